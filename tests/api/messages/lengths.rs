//! Messages whose length only the sender knows.

use std::collections::BTreeMap;

use ringfold::{Any, Error};

use super::{LONG, message};
use crate::common::ranks::{Links, Ranks};
use crate::{assert_fails, everywhere};

#[test]
fn a_receive_need_not_know_the_length() {
    let words = || BTreeMap::from([("one".to_owned(), vec![1.5]), ("two".to_owned(), vec![])]);
    everywhere(&[2], |comm| {
        if comm.rank() == 0 {
            comm.send_message(&[1.0_f32, 2.0, 3.0], 1, 5).unwrap();
            [0, 9, LONG]
                .into_iter()
                .for_each(|len| comm.send_message(&message(0, len), 1, 6).unwrap());
            comm.send_value(&words(), 1, 7).unwrap();
            return comm.send_value(&7_u8, 1, 8).unwrap();
        }
        let short = comm.receive_message(&mut [0.0_f32; 2], 0, 5).unwrap_err();
        assert!(
            matches!(
                short,
                Error::Length {
                    expected: 3,
                    actual: 2,
                    ..
                }
            ) && !short.is_fatal()
        );
        let mut room = [0.0_f32; 8];
        assert_eq!(comm.receive_message(&mut room, 0, 5).unwrap().len, 3);
        assert_eq!(room[..4], [1.0, 2.0, 3.0, 0.0]);

        let mut vector = vec![1_u32; 5];
        for len in [0, 9] {
            comm.receive_resizing(&mut vector, Any, 6).unwrap();
            assert_eq!(vector, message(0, len));
        }
        assert!(comm.start_receive_resizing(vector, 0, 6).wait().unwrap().0 == message(0, LONG));
        assert_eq!(
            comm.receive_value::<BTreeMap<String, Vec<f64>>>(0, Any)
                .unwrap()
                .0,
            words()
        );
        assert_fails(comm.receive_value::<i8>(0, 8), "not a value of type i8");
    });
}

#[test]
fn a_length_past_the_limit_is_refused_before_anything_is_allocated() {
    let ranks = Ranks::new(1, Links::Shared).with(|_, config| config.message_limit = 100);
    ranks.threads(|comm| {
        comm.send_message(&[1_u8; 101], 0, 0).unwrap();
        let mut vector = Vec::<u8>::new();
        assert_fails(
            comm.receive_resizing(&mut vector, 0, 0),
            "RINGFOLD_MESSAGE_LIMIT",
        );
        assert_eq!(vector.capacity(), 0);
        assert_eq!(
            comm.receive_message(&mut [0_u8; 200], 0, 0).unwrap().len,
            101
        );
    });
}
