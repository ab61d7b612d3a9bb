//! The flags of nccl-tests that mean nothing here.

/// Each one's letter, long name, and the reason.
const UNUSED: [(char, &str, &str); 11] = [
    ('p', "parallel_init", "ranks always join in parallel"),
    ('y', "stream_null", "each rank has a stream of its own"),
    (
        'C',
        "report_cputime",
        "only the time to completion is reported",
    ),
    ('I', "per_iter_timing", "iterations are timed in batches"),
    ('K', "per_iter_skip", "iterations are timed in batches"),
    ('S', "report_timestamps", "rows carry no timestamp"),
    ('M', "memory_report", "memory use is not reported"),
    ('R', "local_register", "buffers need no registering"),
    ('x', "cta_policy", "there is no such policy"),
    ('D', "device_implementation", "there is no device-side API"),
    ('V', "device_cta_count", "there is no device-side API"),
];

/// Accepts each of [`UNUSED`] as 0, which is how scripts turn them off, and refuses any other value.
pub struct Unused;

impl clap::Args for Unused {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(UNUSED.map(|(short, long, reason)| {
            let parse = move |text: &str| match text.trim() {
                "0" => Ok(()),
                _ => Err(format!("nccl-tests' -{short} means nothing here: {reason}")),
            };
            let flag = clap::Arg::new(long).short(short).long(long).hide(true);
            flag.num_args(0..=1)
                .default_missing_value("1")
                .value_parser(parse)
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Unused {
    fn from_arg_matches(_: &clap::ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self)
    }

    fn update_from_arg_matches(&mut self, _: &clap::ArgMatches) -> Result<(), clap::Error> {
        Ok(())
    }
}
