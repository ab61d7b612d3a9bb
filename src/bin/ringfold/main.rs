//! The `ringfold` command.

fn main() -> std::process::ExitCode {
    ringfold::cli::main(std::env::args_os(), None).into()
}
