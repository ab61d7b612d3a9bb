//! The benchmark as a function, for plans that a program has written.

use clap::Parser;
use ringfold::plan::Proof;
use ringfold::{Error, Launch, UniqueId};

use super::flags::{Choice, Options, Pattern};
use super::process::{self, Placement};
use super::report::{Report, live};
use super::setup::{Contender, Setup};
use crate::cli::failure::{Failure, Result};

#[derive(Parser)]
#[command(name = "time_plans", no_binary_name = true)]
struct Flags {
    #[command(flatten)]
    options: Options,
}

/// Checks and times plans of your own beside Ringfold's choice, with the code of `ringfold bench`, and prints
/// its table.
///
/// Each proof has a name for its column. The proofs give the collective, the root and the number of ranks, and
/// must agree on those. `flags` are the others of `ringfold bench`, such as `["-e", "1M", "--algo", "ring"]`.
///
/// With no launcher the ranks are threads of this process. Under a launcher every process makes this call, and
/// only the first gets the report. A wrong result is an error.
///
/// ```
/// use ringfold::plan::{Form, Place, Plan, Step, Topology, check};
///
/// let plans = vec![
///     Plan::new(1, [Step::on(0).read(Place::Input).write(Place::Output).send(1)]),
///     Plan::new(1, [Step::on(0).receive(0, Form::Term).write(Place::Output)]),
/// ];
/// let proof = check(ringfold::Collective::Broadcast, 0, &Topology::one_host(2), plans)?;
/// let report = ringfold::bench::time_plans(&[("hand-over", &proof)], ["-e", "1K", "-n", "5"])?;
/// assert_eq!(report.unwrap().libraries, ["hand-over", "ringfold"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn time_plans(
    proofs: &[(&str, &Proof)],
    flags: impl IntoIterator<Item = impl Into<std::ffi::OsString> + Clone>,
) -> ringfold::Result<Option<Report>> {
    let flags = Flags::try_parse_from(flags).map_err(|error| Error::Invalid(error.to_string()))?;
    run(proofs, flags.options).map_err(Failure::into_error)
}

fn run(proofs: &[(&str, &Proof)], mut options: Options) -> Result<Option<Report>> {
    let call_of = |proof: &Proof| (proof.collective(), proof.root(), proof.plans().len());
    let (collective, root, ranks) = match proofs {
        [] => return Err(Failure::usage("there are no plans to time")),
        [(_, first), ..] => call_of(first),
    };
    if proofs
        .iter()
        .any(|it| call_of(it.1) != (collective, root, ranks))
    {
        return Err(Failure::usage(
            "the plans differ in their collective, root or number of ranks",
        ));
    }
    if !options.collectives.is_empty() || options.ranks.is_some() || options.from.is_some() {
        return Err(Failure::usage(
            "the plans give the collective and the number of ranks, so flags cannot",
        ));
    }
    live::check_files(&options)?;
    options.collectives = vec![Choice::One(Pattern::even(collective))];
    options.root = Choice::One(if collective.is_rooted() { root } else { 0 });
    options.ranks = Some(ranks);

    let placement = match Launch::from_env()? {
        Some(launch) => Placement::from(launch),
        None => Placement::alone(UniqueId::local()?),
    };
    let ranks_of_a_thread = placement.processes * options.ranks_per_thread.unwrap_or(1);
    options
        .threads
        .get_or_insert((ranks / ranks_of_a_thread).max(1));
    let contender = |&(name, proof): &(&str, &Proof)| Contender::Plans {
        name: name.into(),
        proof: proof.clone().into(),
    };
    let own = proofs.iter().map(contender).collect();
    let setup = Setup::new(options, Some(placement.processes), own)?;
    let outcome = process::run(setup, placement)?;
    match outcome.wrong {
        0 => Ok(outcome.report),
        wrong => Err(Failure::new(format!(
            "{wrong} elements of the results were wrong"
        ))),
    }
}
