//! Serialisable values.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::common::ranks::{Links, Ranks};
use crate::common::reference::in_order;
use crate::{assert_fails, everywhere, sum};

fn table(rank: usize) -> BTreeMap<String, Vec<f64>> {
    (0..rank)
        .map(|key| (format!("é{key}"), vec![rank as f64 + 0.5; key * 20_000]))
        .collect()
}

#[test]
fn values_are_broadcast_and_gathered() {
    everywhere(&[1, 4], |mut comm| {
        let rank = comm.rank();
        let last = comm.size() - 1;
        let mut text = "ü".repeat(rank * 3);
        comm.broadcast_value(&mut text, last / 2).unwrap();
        assert_eq!(text, "ü".repeat(last / 2 * 3));

        let all = Vec::from_iter((0..=last).map(table));
        assert_eq!(comm.all_gather_values(&table(rank)).unwrap(), all);
        assert_eq!(
            comm.gather_values(&table(rank), &[last]).unwrap(),
            (rank == last).then_some(all)
        );
        assert_eq!(comm.all_gather_values(&()).unwrap().len(), comm.size());
    });
}

#[test]
fn values_are_reduced_in_the_one_order_and_no_rank_combines_many() {
    let join = |a: String, b: String| format!("({a}+{b})");
    everywhere(&[1, 2, 3, 7, 9], |mut comm| {
        let rank = comm.rank();
        let size = comm.size();
        let mut reduces = 0;
        let expected = in_order(
            &Vec::from_iter(0..size),
            &|rank: usize| rank.to_string(),
            &join,
        );
        let counted = |a, b| {
            reduces += 1;
            join(a, b)
        };
        assert_eq!(
            comm.all_reduce_value(rank.to_string(), counted).unwrap(),
            expected
        );
        assert!(reduces <= size.next_power_of_two().ilog2());
        assert_eq!(sum(&mut comm, reduces as usize), size - 1);
        for root in [0, size - 1] {
            let result = comm.reduce_value(rank.to_string(), join, &[root]).unwrap();
            assert_eq!(result.as_ref(), (rank == root).then_some(&expected));
        }
    });
}

#[test]
fn long_values_do_not_meet_the_callers_own_sends() {
    everywhere(&[3], |mut comm| {
        let rank = comm.rank();
        let sent = comm.start_send([rank as u64; 2], (rank + 2) % 3);
        let joined = comm
            .all_reduce_value(vec![rank as u8; 600_000], |a, b| [a, b].concat())
            .unwrap();
        assert!(
            joined
                .iter()
                .copied()
                .eq((0..1_800_000).map(|at| (at / 600_000) as u8))
        );
        let mut received = [9; 2];
        comm.receive(&mut received, (rank + 1) % 3).unwrap();
        assert_eq!(
            (received, sent.wait().is_ok()),
            ([(rank as u64 + 1) % 3; 2], true)
        );
    });
}

/// Cannot be serialised if it is 1, nor deserialised if it is 2.
#[derive(Debug)]
struct Fragile(u8);

impl Serialize for Fragile {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0 == 1 {
            Err(serde::ser::Error::custom("one"))
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Fragile {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = u8::deserialize(deserializer)?;
        if value == 2 {
            Err(serde::de::Error::custom("two"))
        } else {
            Ok(Self(value))
        }
    }
}

#[test]
fn a_value_that_cannot_travel_is_an_error_that_names_its_rank() {
    everywhere(&[5], |mut comm| {
        for (flaw, words) in [
            (1, "rank 3 could not serialise"),
            (2, "from rank 3 could not be deserialised"),
        ] {
            let rank = comm.rank();
            let value = || Fragile(if rank == 3 { flaw } else { 0 });
            assert_fails(comm.all_gather_values(&value()), words);
            assert_fails(comm.all_reduce_value(value(), |a, _| a), words);
            assert_fails(comm.reduce_value(value(), |a, _| a, &[0]), words);
            match comm.broadcast_value(&mut value(), 3) {
                outcome if (rank, flaw) == (3, 2) => outcome.unwrap(),
                outcome => assert_fails(outcome, words),
            }
        }
        assert_eq!(sum(&mut comm, 1), 5);
    });
}

#[test]
fn a_reduce_that_outgrows_the_limit_is_the_same_error_on_all() {
    Ranks::new(4, Links::Tcp)
        .with(|_, config| config.message_limit = 100)
        .threads(|mut comm| {
            let mut reduce = |len| comm.all_reduce_value("x".repeat(len), |a, b| a + &b);
            assert_fails(
                reduce(60),
                "rank 2 announces 121 bytes, but rank 0 accepts at most 100",
            );
            assert_fails(reduce(30), "rank 0 announces 121 bytes");
            assert_eq!(reduce(24).unwrap().len(), 96);
        });
}

#[test]
fn a_panic_in_the_reduce_ends_the_communicator_even_if_it_is_caught() {
    Ranks::new(3, Links::Shared).threads(|mut comm| {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            comm.all_reduce_value(1, |_, _| panic!("on purpose"))
        }));
        assert_eq!(outcome.is_err(), comm.rank() == 0);
        assert_fails(
            outcome.unwrap_or_else(|_| comm.synchronize().map(|()| 0)),
            "rank 0 is lost: it panicked",
        );
    });
}

#[test]
fn a_type_may_live_in_different_modules() {
    mod elsewhere {
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct Fragile(pub u8);
    }
    Ranks::new(2, Links::Shared).threads(|mut comm| match comm.rank() {
        0 => assert_eq!(
            comm.all_gather_values(&vec![Fragile(7)]).unwrap()[1][0].0,
            8
        ),
        _ => assert_eq!(
            comm.all_gather_values(&vec![elsewhere::Fragile(8)])
                .unwrap()[0][0]
                .0,
            7
        ),
    });
}
