//! Runs one function on several ranks, as threads or as real processes.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ringfold::{Algorithm, Communicator, Config, UniqueId};

/// No rank of any test waits longer than this.
pub const TIME_LIMIT: Duration = Duration::from_secs(120);

/// The extent of a test: `full`, or `emulated` if `TEST_EMULATED` is set, as under qemu and Wine.
pub fn scaled<T>(full: T, emulated: T) -> T {
    if std::env::var_os("TEST_EMULATED").is_some() {
        emulated
    } else {
        full
    }
}

/// How the ranks are connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Links {
    Shared,
    Tcp,
    /// Shared memory within each run of this many ranks, and TCP between them.
    Hosts(usize),
}

impl Links {
    pub const ALL: [Self; 3] = [Self::Shared, Self::Tcp, Self::Hosts(2)];

    /// The ranks of each host.
    pub fn hosts(self, size: usize) -> Vec<Vec<usize>> {
        let each = match self {
            Self::Shared => size,
            Self::Tcp => 1,
            Self::Hosts(each) => each,
        };
        Vec::from_iter(0..size)
            .chunks(each)
            .map(<[usize]>::to_vec)
            .collect()
    }
}

/// A world to run.
#[derive(Clone, Copy, Debug)]
pub struct Ranks {
    pub size: usize,
    pub links: Links,
    pub algorithm: Option<Algorithm>,
    /// Changes each rank's settings further.
    pub adjust: fn(usize, &mut Config),
}

impl Ranks {
    pub fn new(size: usize, links: Links) -> Self {
        Self {
            size,
            links,
            algorithm: None,
            adjust: |_, _| {},
        }
    }

    pub fn by(self, algorithm: Option<Algorithm>) -> Self {
        Self { algorithm, ..self }
    }

    pub fn with(self, adjust: fn(usize, &mut Config)) -> Self {
        Self { adjust, ..self }
    }

    pub fn config(&self, rank: usize) -> Config {
        let mut config = Config::default();
        // A runner that kills slow tests sets a shorter timeout, so that a hang ends in an error that explains it.
        let seconds = std::env::var("TEST_TIMEOUT").map(|text| text.parse().unwrap());
        config.timeout = seconds.map_or(TIME_LIMIT, Duration::from_secs);
        config.algorithm = self.algorithm;
        match self.links {
            Links::Shared => {}
            Links::Tcp => config.shared_memory = false,
            Links::Hosts(each) => config.host_id = Some(format!("host-{}", rank / each)),
        }
        (self.adjust)(rank, &mut config);
        config
    }

    /// Runs `body` on a thread for each rank, and returns the results in rank order.
    pub fn threads<R: Send>(self, body: impl Fn(Communicator) -> R + Sync) -> Vec<R> {
        let id = &UniqueId::local().unwrap();
        let body = &body;
        std::thread::scope(|scope| {
            let start = |rank| {
                let thread = std::thread::Builder::new().name(format!(
                    "rank {rank} of {} {:?} {:?}",
                    self.size, self.links, self.algorithm
                ));
                let run = move || {
                    body(Communicator::join(id, rank, self.size, &self.config(rank)).unwrap())
                };
                thread.spawn_scoped(scope, run).unwrap()
            };
            let threads: Vec<_> = (0..self.size).map(start).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("a rank failed"))
                .collect()
        })
    }

    /// Runs `body` in a process for each rank, and fails unless all succeed.
    pub fn processes(self, body: impl FnOnce(Communicator)) {
        let body = |rank| body(Communicator::from_launcher(&self.config(rank)).unwrap());
        if let Some(children) = Children::start(self.size, body) {
            children.expect_success(&format!("{self:?}"));
        }
    }
}

/// The command that runs a program built along with this test: under `TEST_RUNNER`, if that names an emulator.
pub fn command_for(program: impl AsRef<OsStr>) -> Command {
    let Some(runner) = std::env::var_os("TEST_RUNNER") else {
        return Command::new(program);
    };
    let mut command = Command::new(runner);
    command.arg(program);
    command
}

/// Copies of the running test, one for each rank. Those still alive are killed on drop.
pub struct Children(pub Vec<Child>);

impl Children {
    /// Runs this test again in `size` processes, with a launcher's variables set.
    ///
    /// Each copy comes through here too. It gets `None` for the test's earlier worlds, and when it reaches
    /// its own, runs `body` with its rank and exits.
    pub fn start(size: usize, body: impl FnOnce(usize)) -> Option<Self> {
        Self::start_with(size, |_, _| {}, body)
    }

    /// The same, with a say in each rank's command.
    pub fn start_with(
        size: usize,
        prepare: impl Fn(usize, &mut Command),
        body: impl FnOnce(usize),
    ) -> Option<Self> {
        thread_local!(static WORLDS: Cell<usize> = const { Cell::new(0) });
        let world = WORLDS.replace(WORLDS.get() + 1).to_string();
        if let Ok(ours) = std::env::var("TEST_WORLD") {
            if ours == world {
                body(std::env::var("RINGFOLD_RANK").unwrap().parse().unwrap());
                println!("{FINISHED}");
                std::process::exit(0);
            }
            return None;
        }
        let test = std::thread::current().name().unwrap().to_owned();
        let id = UniqueId::local().unwrap();
        let start = |rank: usize| {
            let mut command = command_for(std::env::current_exe().unwrap());
            command
                .args([
                    &test,
                    "--exact",
                    "--include-ignored",
                    "--nocapture",
                    "--quiet",
                ])
                .env("TEST_WORLD", &world);
            command
                .env("RINGFOLD_RANK", rank.to_string())
                .env("RINGFOLD_LOCAL_RANK", rank.to_string());
            command
                .env("RINGFOLD_SIZE", size.to_string())
                .env("RINGFOLD_ID", id.to_string());
            prepare(rank, command.stdin(Stdio::null()).stdout(Stdio::piped()));
            command.spawn().unwrap()
        };
        Some(Self((0..size).map(start).collect()))
    }

    /// Waits for all, and fails unless each ran its body to the end.
    pub fn expect_success(mut self, world: &str) {
        for rank in 0..self.0.len() {
            self.expect_success_of(rank, world);
        }
    }

    /// The same for one rank. Returns what it printed.
    pub fn expect_success_of(&mut self, rank: usize, world: &str) -> String {
        let child = &mut self.0[rank];
        let deadline = Instant::now() + 2 * TIME_LIMIT;
        while child.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "rank {rank} of {world} hangs");
            std::thread::sleep(Duration::from_millis(2));
        }
        let status = child.wait().unwrap();
        let mut output = String::new();
        child
            .stdout
            .take()
            .unwrap()
            .read_to_string(&mut output)
            .unwrap();
        assert!(
            status.success() && output.contains(FINISHED),
            "rank {rank} of {world}: {status}\n{output}"
        );
        output
    }
}

const FINISHED: &str = "this rank has finished";

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            _ = child.kill();
            _ = child.wait();
        }
    }
}
