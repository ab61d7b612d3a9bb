//! Which links are slow. There is no right speed, so each is compared with the others of its kind.

use serde::{Deserialize, Serialize};

use super::finding::Finding;
use ringfold::config::Protection;
use ringfold::study::units::duration;

/// How many times worse than a good link a slow one is.
const FACTOR: f64 = 4.0;
/// Latencies that differ by less than this many seconds may differ only in who had to be woken.
const JITTER: f64 = 200e-6;
const MOST_NAMED: usize = 16;

pub const TEST_THE_HARDWARE: &str = "test both hosts' memory and network cards before any real job";

/// One direction of one link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub from: usize,
    pub to: usize,
    pub is_shared: bool,
    pub protection: Protection,
    /// Half a round trip, in seconds.
    pub latency: f64,
    /// In bytes a second.
    pub bandwidth: f64,
    pub is_intact: bool,
}

impl Reading {
    pub fn pair(&self) -> (usize, usize) {
        (self.from.min(self.to), self.from.max(self.to))
    }

    /// Keeps the better figures, and any damage.
    pub fn improve(&mut self, again: &Self) {
        self.latency = self.latency.min(again.latency);
        self.bandwidth = self.bandwidth.max(again.bandwidth);
        self.is_intact &= again.is_intact;
    }

    fn speed(&self) -> String {
        format!(
            "{:.1} MB/s, {}",
            self.bandwidth / 1e6,
            duration(self.latency)
        )
    }
}

/// The figures that the best quarter of the links of a kind reach. One bad rank of three spoils two thirds
/// of the links, so the median would not do.
fn good(readings: &[Reading], is_shared: bool) -> Option<Reading> {
    let of_kind = || {
        readings
            .iter()
            .filter(|reading| reading.is_shared == is_shared)
    };
    let quartile = |badness: fn(&Reading) -> f64| {
        let mut values = Vec::from_iter(of_kind().map(badness));
        values.sort_by(f64::total_cmp);
        values[(values.len() - 1) / 4]
    };
    let any = *of_kind().next()?;
    Some(Reading {
        latency: quartile(|it| it.latency),
        bandwidth: -quartile(|it| -it.bandwidth),
        ..any
    })
}

/// The slow links, the narrowest first.
pub fn slow(readings: &[Reading]) -> Vec<&Reading> {
    let standards = [false, true].map(|is_shared| good(readings, is_shared));
    let is_slow = |it: &&Reading| {
        standards[usize::from(it.is_shared)].is_some_and(|good| {
            it.bandwidth * FACTOR < good.bandwidth || it.latency > good.latency * FACTOR + JITTER
        })
    };
    let mut slow = Vec::from_iter(readings.iter().filter(is_slow));
    slow.sort_by(|a, b| a.bandwidth.total_cmp(&b.bandwidth));
    slow
}

/// How the links that do not use shared memory are protected.
fn protection(readings: &[Reading]) -> Option<Finding> {
    const TOPIC: &str = "protection";
    let over_tcp = readings.iter().filter(|reading| !reading.is_shared);
    Some(match over_tcp.map(|reading| reading.protection).max()? {
        Protection::None => Finding::good(TOPIC, "none is needed, as no data leave this machine"),
        checksum @ Protection::Checksum => Finding::note(
            TOPIC,
            format!("only a {checksum}, so whoever is on the path can read and change the data"),
            "unset RINGFOLD_ENCRYPTION, unless the network is trusted",
        ),
        encryption => Finding::good(TOPIC, format!("{encryption} between machines")),
    })
}

/// `hosts` has the name of each rank's host.
pub fn findings(readings: &[Reading], hosts: &[String]) -> Vec<Finding> {
    let name = |rank: usize| format!("rank {rank} ({})", hosts[rank]);
    let way = |it: &Reading| format!("{} to {}", name(it.from), name(it.to));
    let mut findings = Vec::new();
    for (is_shared, topic) in [(true, "shared memory"), (false, "TCP")] {
        let pairs = readings
            .iter()
            .filter(|it| it.is_shared == is_shared)
            .count()
            / 2;
        let fact =
            |good: Reading| format!("pairs tested: {pairs}; a good one has {}", good.speed());
        findings.extend(good(readings, is_shared).map(|good| Finding::good(topic, fact(good))));
    }
    findings.extend(protection(readings));
    let is_detour = |it: &&Reading| !it.is_shared && hosts[it.from] == hosts[it.to];
    findings.extend(readings.iter().find(is_detour).map(|it| {
        let remedy =
            "RINGFOLD_LOG=info says why; containers share memory only in one network namespace";
        Finding::note(
            "TCP",
            format!("{} is TCP, though the hosts' names are equal", way(it)),
            remedy,
        )
    }));
    findings.extend(
        readings
            .iter()
            .filter(|it| !it.is_intact)
            .take(MOST_NAMED)
            .map(|it| Finding::problem("damaged data", way(it), TEST_THE_HARDWARE)),
    );

    let slow = slow(readings);
    for it in slow.iter().take(MOST_NAMED) {
        let remedy = match it.is_shared {
            true => "see whether other programs keep their cores busy, and pin the ranks to cores",
            false => {
                "check the cable, the port's speed and traffic shaping, or choose another interface with \
                      RINGFOLD_SOCKET_IFNAME"
            }
        };
        findings.push(Finding::problem(
            "slow link",
            format!("{}: {}", way(it), it.speed()),
            remedy,
        ));
    }
    let in_all = |&rank: &usize| slow.iter().all(|it| it.from == rank || it.to == rank);
    match Vec::from_iter((0..hosts.len()).filter(in_all))[..] {
        [rank] => {
            let fact = format!("all {} have {} at one end", slow.len(), name(rank));
            findings.push(Finding::note(
                "slow links",
                fact,
                "look at that rank's host first",
            ));
        }
        _ if slow.len() > MOST_NAMED => {
            findings.push(Finding::note(
                "slow links",
                format!("{} in all", slow.len()),
                "look for a switch that they share",
            ));
        }
        _ => {}
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    type Spoil = fn(&mut Reading);

    /// The facts of what is not good, among ranks on hosts of `per_host`, after `spoil`.
    fn judged(ranks: usize, per_host: usize, spoil: Spoil) -> Vec<String> {
        let host = |rank| format!("h{}", rank / per_host);
        let ways = (0..ranks)
            .flat_map(|from| (0..ranks).map(move |to| (from, to)))
            .filter(|(from, to)| from != to);
        let mut readings = Vec::from_iter(ways.map(|(from, to)| {
            let is_shared = from / per_host == to / per_host;
            let (latency, bandwidth) = if is_shared { (2e-7, 2e10) } else { (2e-5, 1e9) };
            let noise = 1.0 + ((from * 7 + to) % 5) as f64 / 4.0;
            Reading {
                from,
                to,
                is_shared,
                protection: Protection::Encryption,
                latency: latency * noise,
                bandwidth: bandwidth / noise,
                is_intact: true,
            }
        }));
        readings.iter_mut().for_each(spoil);
        let findings = findings(&readings, &Vec::from_iter((0..ranks).map(host)));
        findings
            .into_iter()
            .filter(|it| it.remedy.is_some())
            .map(|it| format!("{}: {}", it.topic, it.fact))
            .collect()
    }

    #[test]
    fn noise_and_a_slower_kind_of_link_are_no_problem() {
        assert_eq!(judged(8, 4, |_| {}), [""; 0]);
    }

    #[test]
    fn one_narrow_long_or_damaging_direction_is_named() {
        let spoilers: [(Spoil, &str); 3] = [
            (
                |it| {
                    it.bandwidth /= if (it.from, it.to) == (1, 6) {
                        10.0
                    } else {
                        1.0
                    }
                },
                "slow link",
            ),
            (
                |it| {
                    it.latency += if (it.from, it.to) == (1, 6) {
                        1e-3
                    } else {
                        0.0
                    }
                },
                "slow link",
            ),
            (
                |it| it.is_intact = (it.from, it.to) != (1, 6),
                "damaged data",
            ),
        ];
        for (spoil, topic) in spoilers {
            let facts = judged(8, 4, spoil);
            assert!(
                facts.len() == 1
                    && facts[0].starts_with(&format!("{topic}: rank 1 (h0) to rank 6 (h1)")),
                "{facts:?}"
            );
        }
    }

    #[test]
    fn a_rank_that_spoils_most_links_is_still_found() {
        let facts = judged(3, 1, |it| {
            it.bandwidth /= if it.pair().1 == 2 { 10.0 } else { 1.0 }
        });
        assert_eq!(
            facts.last().unwrap(),
            "slow links: all 4 have rank 2 (h2) at one end"
        );
    }
}
