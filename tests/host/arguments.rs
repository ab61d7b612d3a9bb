//! The forms that buffers take, and wrong arguments: refused before anything is sent.

use ringfold::raw::Buffers;
use ringfold::{Element, Error, Memory, Operation, Operator, Sum, View};

use crate::common::ranks::{Links, Ranks};

#[test]
fn one_buffer_works_in_place() {
    Ranks::new(3, Links::Shared).threads(|mut comm| {
        let me = comm.rank();
        let at_root = comm.rank() == 1;
        let mine = |len: usize| Vec::from_iter((0..len).map(|index| (100 * me + index) as i32));

        let mut buffer = mine(6);
        comm.reduce_scatter(&mut buffer, Sum).unwrap();
        assert_eq!(
            buffer[2 * me..][..2],
            [300 + 6 * me as i32, 303 + 6 * me as i32]
        );
        comm.all_gather(&mut buffer).unwrap();
        assert_eq!(buffer, [300, 303, 306, 309, 312, 315]);

        let mut buffer = mine(3);
        comm.all_to_all(&mut buffer).unwrap();
        assert_eq!(buffer, [0, 100, 200].map(|from| from + me as i32));

        let mut buffer = mine(if at_root { 6 } else { me + 1 });
        comm.gather_uneven(&mut buffer, if at_root { &[1, 2, 3] } else { &[] }, 1)
            .unwrap();
        assert_eq!(
            buffer,
            if at_root {
                vec![0, 101, 102, 200, 201, 202]
            } else {
                mine(me + 1)
            }
        );

        let mut buffer = mine(if at_root { 6 } else { 2 });
        comm.scatter(&mut buffer, 1).unwrap();
        assert_eq!(
            buffer,
            if at_root {
                mine(6)
            } else {
                vec![100 + 2 * me as i32, 101 + 2 * me as i32]
            }
        );

        let mut total = [0; 2];
        comm.reduce((&mine(2), at_root.then_some(&mut total)), Sum, 1)
            .unwrap();
        comm.broadcast((at_root.then_some(&total.clone()), &mut total), 1)
            .unwrap();
        assert_eq!(total, [300, 303]);
    });
}

#[test]
fn wrong_arguments_are_named_and_leave_the_communicator_usable() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let input = [1_u32; 6];
        let mut output = [0_u32; 5];
        let mut word = [0_u32; 1];
        let base = output.as_mut_ptr() as usize;
        let raw = |at: usize, format| {
            // SAFETY: each view lies within `output`, and no call gets as far as using one.
            Some(unsafe { View::from_raw(base + 4 * at, 4, format, Memory::Host) })
        };
        // Only rank 0 errs, so anything that it sent or counted would spoil the call at the end.
        if comm.rank() == 0 {
            let refusal = comm.all_reduce((&input, &mut output), Sum).unwrap_err();
            assert!(matches!(
                refusal,
                Error::Length {
                    expected: 6,
                    actual: 5,
                    ..
                }
            ));
            let refusals = [
                (
                    Err(refusal),
                    "all_reduce: the output has 5 elements, but 6 are needed",
                ),
                (
                    comm.reduce_scatter((&input, &mut output), Sum),
                    "the input has 6 elements, but 10 are needed",
                ),
                (
                    comm.all_gather((&input, &mut output)),
                    "the output has 5 elements, but 12 are needed",
                ),
                (
                    comm.all_to_all(&mut output),
                    "5 elements, which do not divide among 2 ranks",
                ),
                (
                    comm.all_gather_uneven((&input, &mut output), &[2, 3]),
                    "the input has 6 elements, but 2 are",
                ),
                (
                    comm.all_gather_uneven(&mut output, &[5]),
                    "the list of counts has 1 elements, but 2 are",
                ),
                (
                    comm.all_gather_uneven(&mut output, &[usize::MAX, 6]),
                    "the output has 5 elements",
                ),
                (
                    comm.all_to_all_uneven(&mut output, &[2, 3], &[2, 3]),
                    "may not overlap",
                ),
                (
                    comm.all_to_all_uneven((&input, &mut output), &[3, 3], &[2, 3]),
                    "from this rank itself",
                ),
                (
                    comm.broadcast(&mut output, 2),
                    "there is no rank 2 among 2 ranks",
                ),
                (comm.send(&input, 7), "there is no rank 7"),
                (comm.reduce(&input, Sum, 0), "rank 0 needs an output buffer"),
                (
                    comm.receive(&mut output, 0),
                    "its receive in the same group",
                ),
                (
                    comm.group([
                        Operation::all_reduce(&mut word, Sum),
                        Operation::send(&input, 9),
                    ]),
                    "no rank 9",
                ),
                (
                    comm.all_reduce(&mut [1.0_f32], Operator::BitXor),
                    "cannot reduce f32",
                ),
                (
                    comm.all_reduce(
                        Buffers::new(raw(0, u32::FORMAT), raw(1, u32::FORMAT)),
                        Operator::Sum,
                    ),
                    "overlap",
                ),
                (
                    comm.all_reduce(
                        Buffers::new(raw(0, u32::FORMAT), raw(0, f32::FORMAT)),
                        Operator::Sum,
                    ),
                    "is f32",
                ),
            ];
            for (outcome, words) in refusals {
                let message = outcome.expect_err(words).to_string();
                assert!(message.contains(words), "{message:?} lacks {words:?}");
            }
        }
        word[0] = 20 + comm.rank() as u32;
        comm.all_reduce(&mut word, Sum).unwrap();
        assert_eq!(word, [41]);
    });
}
