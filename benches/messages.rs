//! Times sends and receives. `benches/messages.py` runs it beside `messages.c`, which does the same with MPI.
//!
//! On its own: `ringfold run -n 2 -- PROGRAM`. Each line is a name, a tab, and the median time in microseconds.

mod timing;

use std::time::Instant;

use ringfold::{Any, Communicator, Result};

const TASK: u64 = 1;
const STOP: u64 = 2;

/// Prints the median of seven batches, divided by `count`. An eighth batch before them warms up.
fn time(
    comm: &mut Communicator,
    name: &str,
    count: usize,
    mut batch: impl FnMut(&mut Communicator) -> Result<()>,
) -> Result<()> {
    comm.barrier()?;
    batch(comm)?;
    let [seconds] = timing::median_seconds(7, |_, start| {
        comm.barrier()?;
        *start = Instant::now();
        batch(comm)
    })?;
    if comm.rank() == 0 {
        println!("{name}\t{:.3}", seconds * 1e6 / count as f64);
    }
    Ok(())
}

fn ping_pong(comm: &mut Communicator, bytes: usize) -> Result<()> {
    let count = (20_000_000 / (bytes + 10_000)).max(4);
    let mut buffer = vec![0_u8; bytes];
    time(comm, &format!("round trip, {bytes} B"), count, |comm| {
        for _ in 0..count {
            if comm.rank() == 0 {
                comm.send(&buffer, 1)?;
                comm.receive(&mut buffer, 1)?;
            } else {
                comm.receive(&mut buffer, 0)?;
                buffer[0] = buffer[0].wrapping_add(1);
                comm.send(&buffer, 0)?;
            }
        }
        Ok(())
    })?;
    assert_eq!(buffer[0], (8 * count) as u8);
    Ok(())
}

/// Both ranks start a receive and a send, and wait for them.
fn started_exchange(comm: &mut Communicator) -> Result<()> {
    const COUNT: usize = 2000;
    let peer = 1 - comm.rank();
    time(comm, "started exchange, 8 B", COUNT, |comm| {
        for round in 0..COUNT as u64 {
            let received = comm.start_receive(0_u64, peer);
            let sent = comm.start_send(round, peer);
            assert_eq!(received.wait()?, sent.wait()?);
        }
        Ok(())
    })
}

/// Rank 0 posts receives with different tags, and rank 1 sends to them in the opposite order.
fn pending_receives(comm: &mut Communicator, count: usize) -> Result<()> {
    time(
        comm,
        &format!("each of {count} pending receives"),
        count,
        |comm| {
            let tags = 0..count as u64;
            if comm.rank() == 1 {
                comm.barrier()?;
                return tags
                    .rev()
                    .try_for_each(|tag| comm.send_message(&tag, 0, tag));
            }
            let receives =
                Vec::from_iter(tags.map(|tag| comm.start_receive_message(0_u64, 1, tag)));
            comm.barrier()?;
            for (receive, tag) in receives.into_iter().zip(0..) {
                assert_eq!(receive.wait()?.0, tag);
            }
            Ok(())
        },
    )
}

/// Tasks that take no time, so that only their messages count. An answer has 1 to 32 numbers.
fn task_farm(comm: &mut Communicator) -> Result<()> {
    const TASKS: u64 = 4000;
    time(
        comm,
        &format!("task farm, {} ranks", comm.size()),
        TASKS as usize,
        |comm| {
            let mut numbers = [0_u64; 32];
            if comm.rank() > 0 {
                while comm.receive_message(&mut numbers, 0, Any)?.tag == TASK {
                    comm.send_message(&numbers[..1 + numbers[0] as usize % 32], 0, TASK)?;
                }
                return Ok(());
            }
            let workers = comm.size() as u64 - 1;
            (0..workers).try_for_each(|task| comm.send_message(&task, 1 + task as usize, TASK))?;
            let mut sum = 0;
            for task in workers..TASKS + workers {
                let worker = comm.receive_message(&mut numbers, Any, TASK)?.source;
                sum += numbers[0];
                comm.send_message(&task, worker, if task < TASKS { TASK } else { STOP })?;
            }
            assert_eq!(sum, TASKS * (TASKS - 1) / 2);
            Ok(())
        },
    )
}

fn main() -> Result<()> {
    let comm = &mut Communicator::from_env()?;
    if comm.size() == 2 {
        [8, 1 << 10, 16 << 10, 128 << 10, 1 << 20, 16 << 20]
            .into_iter()
            .try_for_each(|bytes| ping_pong(comm, bytes))?;
        started_exchange(comm)?;
        [1000, 100_000]
            .into_iter()
            .try_for_each(|count| pending_receives(comm, count))?;
    }
    if comm.is_distributed() {
        task_farm(comm)
    } else {
        println!(
            "run this under a launcher with two or more ranks, or through benches/messages.py"
        );
        Ok(())
    }
}
