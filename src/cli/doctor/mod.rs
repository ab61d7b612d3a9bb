//! `ringfold doctor`: what this host offers, what is wrong with it, and what to do about that.

mod finding;
#[cfg(feature = "cuda")]
mod gpu;
mod host;
mod judge;
mod pairs;

use finding::{Finding, Grade};

use super::failure::Result;
use super::output::{print, printable};
use ringfold::{Communicator, Config, Launch};

/// A heading, and what was found under it.
type Section = (String, Vec<Finding>);

pub fn main() -> Result<u8> {
    let (config, mut findings) = host::examine();
    let launch = Launch::from_env().inspect_err(|error| {
        findings.push(Finding::problem(
            "launcher",
            error,
            "unset the launcher's variables, or set them all",
        ));
    });
    let alone = |findings| {
        vec![(
            format!("host {}", ringfold::raw::host::host_name()),
            findings,
        )]
    };
    let sections = match launch.ok().flatten().filter(|launch| launch.size > 1) {
        None => alone(findings),
        Some(launch) => match examine_world(launch, &config, &findings) {
            Ok(None) => return Ok(0),
            Ok(Some(sections)) => sections,
            Err(error @ ringfold::Error::Damaged { .. }) => {
                findings.push(Finding::problem(
                    "damaged data",
                    error,
                    judge::TEST_THE_HARDWARE,
                ));
                alone(findings)
            }
            Err(error) => {
                let remedy = "run the doctor on every rank, and let the hosts reach each other's ports: see \
                              RINGFOLD_SOCKET_IFNAME and RINGFOLD_PORTS";
                findings.push(Finding::problem("world", error, remedy));
                alone(findings)
            }
        },
    };
    let findings = sections.iter().flat_map(|(_, findings)| findings);
    let problems = findings
        .filter(|finding| finding.grade == Grade::Problem)
        .count();
    let summary = match problems {
        0 => "No problem found.\n".to_owned(),
        1 => "1 problem found.\n".to_owned(),
        _ => format!("{problems} problems found.\n"),
    };
    print(&(String::from_iter(sections.iter().map(render)) + &summary))?;
    Ok(u8::from(problems > 0))
}

/// Rank 0 gets the report on all hosts and links.
fn examine_world(
    launch: Launch,
    config: &Config,
    ours: &[Finding],
) -> ringfold::Result<Option<Vec<Section>>> {
    let mut config = config.clone();
    if config.timeout == Config::default().timeout {
        config.timeout = std::time::Duration::from_secs(60);
    }
    let mut comm = Communicator::join(launch.meeting, launch.rank, launch.size, &config)?;
    let links = pairs::examine(&mut comm)?;
    let Some(all) = comm.gather_values(&ours.to_vec(), &[0])? else {
        return Ok(None);
    };

    // The ranks of a host are told apart only if they find different things.
    let mut groups: Vec<(&str, Vec<Finding>, Vec<usize>)> = Vec::new();
    for (member, findings) in comm.members().iter().zip(all) {
        match groups
            .iter_mut()
            .find(|group| group.0 == member.host_name && group.1 == findings)
        {
            Some(group) => group.2.push(member.rank),
            None => groups.push((&member.host_name, findings, vec![member.rank])),
        }
    }
    let hosts = groups
        .into_iter()
        .map(|(host, findings, ranks)| (format!("host {host}, {}", name_ranks(ranks)), findings));
    Ok(Some(hosts.chain([("links".to_owned(), links)]).collect()))
}

/// Such as `rank 3` or `ranks 0, 1, 2`.
fn name_ranks(ranks: Vec<usize>) -> String {
    let numbers = Vec::from_iter(ranks.iter().map(usize::to_string));
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", numbers.join(", "))
}

/// Names and findings come from other ranks, so no control character of theirs reaches the terminal.
fn render((heading, findings): &Section) -> String {
    let mut lines = vec![heading.clone()];
    for Finding {
        grade,
        topic,
        fact,
        remedy,
    } in findings
    {
        let grade = match grade {
            Grade::Good => "ok",
            Grade::Note => "note",
            Grade::Problem => "PROBLEM",
        };
        lines.push(format!("  {grade:<9}{topic:<15}{fact}"));
        lines.extend(remedy.iter().map(|remedy| format!("{:26}→ {remedy}", "")));
    }
    String::from_iter(lines.iter().map(|line| printable(line) + "\n")) + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_name_cannot_control_the_terminal() {
        let name = "evil\x1b[2J\r\n\u{9b}";
        let report = render(&(name.into(), vec![Finding::note(name, name, name)]));
        assert_eq!(
            report.matches(char::is_control).collect::<String>(),
            "\n".repeat(4)
        );
        assert_eq!(report.matches(r"evil\u{1b}[2J\r\n").count(), 4, "{report}");
    }
}
