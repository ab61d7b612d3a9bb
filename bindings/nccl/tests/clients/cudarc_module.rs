//! cudarc's `nccl` module, as published, on the devices that the driver offers.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use cudarc::nccl::{Comm, Id, ReduceOp, group_end, group_start};

use crate::{client, library, output};

const RANKS: usize = 4;
const LEN: usize = 1003;

/// cudarc takes the first `libnccl.so` on the loader's path, which only a new process can change.
fn in_child(name: &str, test: fn()) {
    if std::env::var_os("IS_CHILD").is_some() {
        test();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        return assert!(
            maps.contains(library().to_str().unwrap()),
            "cudarc loaded another library"
        );
    }
    let mut child = client(&std::env::current_exe().unwrap());
    let printed = output(
        child
            .env("IS_CHILD", "1")
            .args(["--exact", &format!("cudarc_module::{name}")]),
    );
    assert!(printed.contains(" 1 passed"), "{printed}");
}

fn term(rank: usize, at: usize) -> f32 {
    ((rank + 2) * (at % 251) + (at + rank) % 4 * 300) as f32
}

fn terms(at: usize) -> impl Iterator<Item = f32> {
    (0..RANKS).map(move |rank| term(rank, at))
}

fn table(len: usize, value: impl Fn(usize) -> f32) -> Vec<f32> {
    (0..len).map(value).collect()
}

fn stream(rank: usize) -> Arc<CudaStream> {
    let device = rank % CudaContext::device_count().unwrap() as usize;
    CudaContext::new(device).unwrap().new_stream().unwrap()
}

/// A rank's input, and an output of each length.
fn buffers(stream: &Arc<CudaStream>, rank: usize) -> [CudaSlice<f32>; 3] {
    let input = stream
        .clone_htod(&table(RANKS * LEN, |at| term(rank, at)))
        .unwrap();
    [
        input,
        stream.alloc_zeros(RANKS * LEN).unwrap(),
        stream.alloc_zeros(LEN).unwrap(),
    ]
}

fn every_collective(rank: usize, id: Id) {
    let stream = stream(rank);
    stream.context().bind_to_thread().unwrap();
    let [input, mut whole, mut part] = buffers(&stream, rank);
    let comm = Comm::from_rank(stream.clone(), rank, RANKS, id).unwrap();
    let read = |buffer: &CudaSlice<f32>| stream.clone_dtoh(buffer).unwrap();
    let sums = table(RANKS * LEN, |at| terms(at).sum());

    comm.all_reduce(&input, &mut whole, &ReduceOp::Max).unwrap();
    assert_eq!(
        read(&whole),
        table(RANKS * LEN, |at| terms(at).fold(0.0, f32::max))
    );
    comm.reduce_scatter(&input, &mut part, &ReduceOp::Sum)
        .unwrap();
    assert_eq!(read(&part), sums[rank * LEN..][..LEN]);
    comm.all_gather(&part, &mut whole).unwrap();
    assert_eq!(read(&whole), sums);
    comm.broadcast((rank == 2).then_some(&input), &mut whole, 2)
        .unwrap();
    assert_eq!(read(&whole), table(RANKS * LEN, |at| term(2, at)));
    comm.reduce(&input, (rank == 1).then_some(&mut whole), &ReduceOp::Sum, 1)
        .unwrap();
    comm.broadcast_in_place(&mut whole, 1).unwrap();

    // Dropping aborts, and the work that is still queued must not suffer.
    drop(comm);
    assert_eq!(read(&whole), sums);
}

#[test]
fn a_thread_for_each_device() {
    in_child("a_thread_for_each_device", || {
        let id = Id::new().unwrap();
        std::thread::scope(|scope| {
            (0..RANKS).for_each(|rank| _ = scope.spawn(move || every_collective(rank, id)))
        });
    });
}

#[test]
fn one_thread_for_all_devices() {
    in_child("one_thread_for_all_devices", || {
        let comms = Comm::from_devices((0..RANKS).map(stream).collect()).unwrap();
        let mut all = Vec::from_iter(
            comms
                .iter()
                .map(|comm| buffers(&comm.stream(), comm.rank())),
        );
        group_start().unwrap();
        for (comm, [input, whole, part]) in comms.iter().zip(&mut all) {
            comm.all_reduce(input, whole, &ReduceOp::Avg).unwrap();
            comm.recv(part, ((comm.rank() + RANKS - 1) % RANKS) as i32)
                .unwrap();
            comm.send(&input.slice(..LEN), ((comm.rank() + 1) % RANKS) as i32)
                .unwrap();
        }
        group_end().unwrap();
        for (comm, [_, whole, part]) in comms.iter().zip(&all) {
            let read = |buffer: &CudaSlice<f32>| comm.stream().clone_dtoh(buffer).unwrap();
            assert_eq!(
                read(whole),
                table(RANKS * LEN, |at| terms(at).sum::<f32>() / RANKS as f32)
            );
            assert_eq!(
                read(part),
                table(LEN, |at| term((comm.rank() + RANKS - 1) % RANKS, at))
            );
        }
    });
}
