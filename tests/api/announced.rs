//! Buffers whose lengths only their owners know.

use crate::common::ranks::{Links, Ranks};
use crate::common::reference::samples;
use crate::{assert_fails, everywhere, sum};

pub const LENGTHS: [usize; 5] = [5, 0, 100_003, 1, 64];

pub fn part(rank: usize) -> Vec<i32> {
    samples(rank, LENGTHS[rank], 7)
}

#[test]
fn uneven_buffers_are_joined_in_rank_order_on_the_roots() {
    everywhere(&[1, 2, 5], |mut comm| {
        let rank = comm.rank();
        let size = comm.size();
        let whole = Vec::from_iter((0..size).flat_map(part));
        let mut output = vec![9; 77];
        assert_eq!(
            comm.all_concatenate(&part(rank), &mut output).unwrap(),
            LENGTHS[..size]
        );
        assert_eq!(output, whole);
        for roots in [vec![size - 1], Vec::from_iter((0..size).step_by(2))] {
            let mut output = vec![9];
            assert_eq!(
                comm.concatenate(&part(rank)[..], &mut output, &roots)
                    .unwrap(),
                LENGTHS[..size]
            );
            assert_eq!(
                output,
                if roots.contains(&rank) {
                    &whole[..]
                } else {
                    &[9]
                }
            );
        }
        assert_eq!(
            comm.all_concatenate(&[0; 0], &mut output).unwrap(),
            vec![0; size]
        );
        assert!(output.is_empty());
    });
}

#[test]
fn a_broadcast_grows_and_shrinks_the_other_ranks_buffers() {
    everywhere(&[1, 5], |mut comm| {
        for root in 0..comm.size() {
            let mut buffer = part(comm.rank());
            comm.broadcast_resizing(&mut buffer, root).unwrap();
            assert_eq!(buffer, part(root));
        }
        assert_fails(comm.broadcast_resizing(&mut part(0), 5), "no rank 5");
    });
}

#[test]
fn a_length_past_any_ranks_limit_is_the_same_error_on_all() {
    for links in Links::ALL {
        let ranks = Ranks::new(3, links)
            .with(|rank, config| config.message_limit = [4000, 400, 4000][rank]);
        ranks.threads(|mut comm| {
            let refusal = "rank 2 announces 404 bytes, but rank 1 accepts at most 400";
            let mut ours = vec![1_u32; 99 + comm.rank()];
            let mut output = Vec::new();
            assert_fails(comm.all_concatenate(&ours, &mut output), refusal);
            assert_fails(comm.broadcast_resizing(&mut ours, 2), refusal);
            assert_eq!((output.capacity(), ours.len()), (0, 99 + comm.rank()));
            comm.broadcast_resizing(&mut ours, 1).unwrap();
            assert_eq!(sum(&mut comm, ours.len()), 300);
        });
    }
}

#[test]
fn different_composite_calls_never_match() {
    let calls: [fn(&mut ringfold::Communicator) -> ringfold::Result<()>; 12] = [
        |comm| comm.all_gather((&[1_u64; 2], &mut [0; 4])),
        |comm| comm.split(Some(0), 0).map(drop),
        |comm| comm.all_concatenate(&[1_u8], &mut Vec::new()).map(drop),
        |comm| comm.all_concatenate(&[0_i8; 0], &mut Vec::new()).map(drop),
        |comm| {
            comm.concatenate(&[0_i8; 0], &mut Vec::new(), &[0])
                .map(drop)
        },
        |comm| comm.broadcast_resizing(&mut vec![0_i8; 0], 0),
        |comm| comm.broadcast_resizing(&mut vec![0_i8; 0], 1),
        |comm| comm.broadcast_value(&mut 1_u8, 1),
        |comm| comm.gather_values(&1_u8, &[1]).map(drop),
        |comm| comm.all_gather_values(&1_u8).map(drop),
        |comm| comm.all_gather_values(&1_i8).map(drop),
        |comm| comm.all_reduce_value(1_i8, i8::max).map(drop),
    ];
    for at in 0..calls.len() {
        Ranks::new(2, Links::ALL[at % 2]).threads(|mut comm| {
            let call = calls[(at + comm.rank()) % calls.len()];
            assert_fails(call(&mut comm), "call #0 differs between ranks");
        });
    }
}
