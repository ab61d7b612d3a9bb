//! `NCCL_ALGO`.

use ringfold::{Algorithm, Collective};

/// The collectives whose algorithm NCCL lets users choose.
const COLLECTIVES: [(&str, Collective); 5] = [
    ("broadcast", Collective::Broadcast),
    ("reduce", Collective::Reduce),
    ("allgather", Collective::AllGather),
    ("reducescatter", Collective::ReduceScatter),
    ("allreduce", Collective::AllReduce),
];

/// NCCL's algorithms. Only the first two exist here.
const ALGORITHMS: [&str; 7] = [
    "ring",
    "tree",
    "pat",
    "nvls",
    "nvlstree",
    "collnetchain",
    "collnetdirect",
];

/// Reads a value such as `ring;allreduce:^ring`. A list that leaves one of ring and tree forces that one,
/// and a list that leaves both forces nothing.
pub fn parse(text: &str) -> Result<Vec<(Collective, Algorithm)>, String> {
    let text = text.to_lowercase();
    let mut allowed = [[true; 2]; COLLECTIVES.len()];
    for clause in text
        .split(';')
        .map(str::trim)
        .filter(|clause| !clause.is_empty())
    {
        let (targets, list) = match clause.split_once(':') {
            Some((name, list)) => {
                let at = position(name, &COLLECTIVES.map(|(name, _)| name))?;
                (&mut allowed[at..=at], list.trim())
            }
            None => (&mut allowed[..], clause),
        };
        let (excludes, list) = list
            .strip_prefix('^')
            .map_or((false, list), |list| (true, list));
        let named = list.split(',').filter(|name| !name.trim().is_empty());
        let named = named
            .map(|name| position(name, &ALGORITHMS))
            .collect::<Result<Vec<_>, _>>()?;
        targets.fill([0, 1].map(|algorithm| named.contains(&algorithm) != excludes));
    }
    let force = |(&(name, collective), allowed): (&(&str, Collective), [bool; 2])| match allowed {
        [true, true] => None,
        [true, false] => Some(Ok((collective, Algorithm::Ring))),
        [false, true] => Some(Ok((collective, Algorithm::Tree))),
        [false, false] => Some(Err(format!(
            "{text:?} leaves {name} neither ring nor tree, which Ringfold has"
        ))),
    };
    COLLECTIVES.iter().zip(allowed).filter_map(force).collect()
}

fn position(word: &str, words: &[&str]) -> Result<usize, String> {
    let found = words.iter().position(|known| *known == word.trim());
    found.ok_or_else(|| format!("{:?} is not one of {}", word.trim(), words.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn algorithm_lists_follow_nccl() {
        let forced = |text| {
            let forced = parse(text).unwrap();
            let of = |collective| {
                forced
                    .iter()
                    .find(|pair| pair.0 == collective)
                    .map(|pair| pair.1.name())
            };
            [Collective::Broadcast, Collective::AllReduce]
                .map(|collective| of(collective).unwrap_or("auto"))
        };
        assert_eq!(forced("Ring"), ["ring", "ring"]);
        assert_eq!(forced("Tree , NVLS"), ["tree", "tree"]);
        assert_eq!(forced("ring,tree"), ["auto", "auto"]);
        assert_eq!(forced("^NVLS,NVLSTree"), ["auto", "auto"]);
        assert_eq!(forced("ring; AllReduce: tree;"), ["ring", "tree"]);
        assert_eq!(forced("allreduce:^tree"), ["auto", "ring"]);
        for (text, complaint) in [
            ("rign", "\"rign\" is not"),
            ("scan:ring", "\"scan\" is not"),
            ("nvls", "neither"),
            ("^ring,tree", "neither"),
        ] {
            assert!(parse(text).unwrap_err().contains(complaint), "{text}");
        }
    }
}
