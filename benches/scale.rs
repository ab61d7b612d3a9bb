//! What large jobs and many groups cost, with real processes on this machine. It needs Linux's `/proc`.
//!
//!     cargo bench --bench scale -- 16,64,256,1024 shared,tcp,hosts
//!     cargo bench --bench scale -- groups
//!
//! `hosts` puts eight ranks on each pretended host. The ranks are started first, and then follow orders on their
//! standard input. Each answers with the time at which it was done.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, SystemTime};

use ringfold::{Communicator, Error, Sum, UniqueId};

/// Seconds on a clock that all processes share.
fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

fn count_entries(path: &str) -> usize {
    std::fs::read_dir(path).unwrap().count()
}

fn sum(comm: &mut Communicator) -> ringfold::Result<()> {
    let mut value = [comm.rank() as u64];
    comm.all_reduce(&mut value, Sum)?;
    assert_eq!(value[0] as usize, (0..comm.size()).sum::<usize>());
    Ok(())
}

fn follow_orders() {
    let mut comm: Option<Communicator> = None;
    let mut groups = Vec::new();
    for order in std::io::stdin().lines() {
        let order = order.unwrap();
        let (verb, number) = order.split_once(' ').unwrap_or((&order, "0"));
        let number: usize = number.parse().unwrap();
        match (verb, &mut comm) {
            ("join", _) => comm = Some(Communicator::from_env().unwrap()),
            ("sum", Some(comm)) => sum(comm).unwrap(),
            ("recover", Some(comm)) => {
                let error = sum(comm).unwrap_err();
                assert!(
                    matches!(error, Error::Lost { rank, .. } if rank == number),
                    "{error}"
                );
                println!("{}", now());
                *comm = comm.shrink(&[]).unwrap().0;
                sum(comm).unwrap();
            }
            ("group", Some(comm)) => {
                let everyone = Vec::from_iter(0..comm.size());
                groups.extend((0..number).map(|_| comm.subgroup(&everyone).unwrap()));
            }
            ("use", _) => groups.iter_mut().for_each(|group| sum(group).unwrap()),
            ("drop", _) => groups.truncate(groups.len() - number),
            _ => {}
        }
        println!("{}", now());
    }
}

struct Rank {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Drop for Rank {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

struct Job(Vec<Rank>);

impl Job {
    /// Starts the processes under the usual soft limit on descriptors. They have not joined yet.
    fn start(size: usize, links: &str) -> Self {
        let id = UniqueId::local().unwrap().to_string();
        let start = |rank: usize| {
            let mut command = Command::new("sh");
            command.args(["-c", "ulimit -Sn 1024 && exec \"$0\""]);
            command.arg(std::env::current_exe().unwrap());
            command.env("RINGFOLD_ID", &id);
            command.env("RINGFOLD_RANK", rank.to_string());
            command.env("RINGFOLD_SIZE", size.to_string());
            match links {
                "shared" => &mut command,
                "tcp" => command.env("RINGFOLD_SHM_DISABLE", "1"),
                "hosts" => command.env("RINGFOLD_HOSTID", (rank / 8).to_string()),
                other => panic!("{other:?} is not shared, tcp or hosts"),
            };
            let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
            let mut process = process.expect("raise `ulimit -n` to four times the number of ranks");
            let answers = BufReader::new(process.stdout.take().unwrap());
            Rank { process, answers }
        };
        let mut job = Self((0..size).map(start).collect());
        job.time("wake");
        job
    }

    fn tell(&mut self, order: &str) {
        let line = format!("{order}\n");
        for rank in &mut self.0 {
            rank.process
                .stdin
                .as_mut()
                .unwrap()
                .write_all(line.as_bytes())
                .unwrap();
        }
    }

    /// The latest of the ranks' next answers.
    fn last_answer(&mut self) -> f64 {
        let answer = |rank: &mut Rank| {
            let mut line = String::new();
            rank.answers.read_line(&mut line).unwrap();
            line.trim().parse().expect("a rank has failed")
        };
        self.0.iter_mut().map(answer).fold(0.0, f64::max)
    }

    /// The seconds until the last rank has carried out `order`.
    fn time(&mut self, order: &str) -> f64 {
        let started = now();
        self.tell(order);
        self.last_answer() - started
    }

    /// The most entries that any rank has in this folder of its `/proc`.
    fn most(&self, folder: &str) -> usize {
        let count = |rank: &Rank| count_entries(&format!("/proc/{}/{folder}", rank.process.id()));
        self.0.iter().map(count).max().unwrap()
    }

    /// The CPU seconds that all threads of all ranks have used.
    fn cpu_time(&self) -> f64 {
        let threads = |rank: &Rank| std::fs::read_dir(format!("/proc/{}/task", rank.process.id()));
        let threads = self.0.iter().flat_map(|rank| threads(rank).unwrap());
        let nanoseconds = |thread: std::fs::DirEntry| {
            let text = std::fs::read_to_string(thread.path().join("schedstat")).unwrap();
            text.split(' ').next().unwrap().parse::<f64>().unwrap()
        };
        threads.flatten().map(nanoseconds).sum::<f64>() / 1e9
    }
}

fn measure_job(size: usize, links: &str) {
    let mut job = Job::start(size, links);
    let join = job.time("join");
    let descriptors = job.most("fd");

    let idle_time = Duration::from_secs(if size >= 256 { 2 } else { 1 });
    let cpu_before = job.cpu_time();
    let started = now();
    std::thread::sleep(idle_time);
    let idle = (job.cpu_time() - cpu_before) / (now() - started);
    let first_sum = job.time("sum");

    // The others are waiting for the victim in a call when it is killed.
    let mut victim = job.0.remove(size / 2);
    job.tell(&format!("recover {}", size / 2));
    std::thread::sleep(Duration::from_millis(200));
    let killed = now();
    victim.process.kill().unwrap();
    let named = job.last_answer() - killed;
    let recovered = job.last_answer() - killed;
    println!(
        "| {size} | {links} | {:.0} | {descriptors} | {:.1}% | {:.0} | {:.1} | {:.1} |",
        join * 1e3,
        idle * 100.0,
        first_sum * 1e3,
        named * 1e3,
        recovered * 1e3
    );
}

fn measure_groups(size: usize, links: &str) {
    let mut job = Job::start(size, links);
    job.time("join");
    let before = [job.most("task"), job.most("fd")];
    let each = job.time("group 1000") / 1000.0;
    let threads = job.most("task") as i64 - before[0] as i64;
    let descriptors = job.most("fd") as i64 - before[1] as i64;
    let used = job.time("use");

    let stopped = job.0.remove(size - 1);
    let pid = stopped.process.id().to_string();
    assert!(
        Command::new("sh")
            .args(["-c", "kill -STOP $0", &pid])
            .status()
            .unwrap()
            .success()
    );
    let dropped = job.time("drop 50");
    println!(
        "| {size} | {links} | {:.3} | {threads} | {descriptors} | {:.0} | {:.1} |",
        each * 1e3,
        used * 1e3,
        dropped * 1e3
    );
}

fn main() {
    if std::env::var_os("RINGFOLD_RANK").is_some() {
        return follow_orders();
    }
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|it| !it.starts_with("--")));
    let sizes = arguments.first().map_or("4,16,64", String::as_str);
    let links = arguments.get(1).map_or("shared,tcp,hosts", String::as_str);
    if sizes == "groups" {
        println!(
            "| Ranks | Links | One group, ms | New threads | New descriptors | First call on each of 1,000, ms \
             | Drop 50 with a peer stopped, ms |"
        );
        for size in [2, 8] {
            ["shared", "tcp"]
                .iter()
                .for_each(|links| measure_groups(size, links));
        }
        return;
    }
    println!(
        "| Ranks | Links | Join, ms | Descriptors | Idle, of one core | First all-reduce, ms \
         | Kill named by all, ms | Kill to next all-reduce, ms |"
    );
    for size in sizes.split(',') {
        let size = size.parse().expect("give sizes such as 16,64, or `groups`");
        links.split(',').for_each(|links| measure_job(size, links));
    }
}
