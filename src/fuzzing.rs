//! A way in to each decoder, for the targets in `fuzz/`. None may panic, whatever the bytes.

pub use crate::bootstrap::fuzzing::{environment, handshake, id};
pub use crate::control::fuzzing::control;
pub use crate::runtime::messages::fuzzing::frames;
pub use crate::transport::tcp::fuzzing::records;
use crate::types::call::Call;

/// The signature in a data message's header.
pub fn signature(input: &[u8]) {
    let padded = [input, &[0; 16]].concat();
    if let Some(call) = Call::from_words(bytemuck::pod_read_unaligned(&padded[..16])) {
        assert_eq!(Call::from_words(call.to_words()), Some(call), "{call:#}");
        _ = call.beside(&call);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::handshake::greet;
    use crate::bootstrap::secret::digest;

    /// The ordinary tests build the targets too, so that they cannot fall behind the decoders.
    #[test]
    fn every_target_holds_on_seeded_inputs() {
        for seed in 0..100_u8 {
            let block = |number: u8| digest::<32>(&[&[seed, number]]);
            let mut input = Vec::from_iter((0..10).flat_map(block));
            input.truncate(3 * usize::from(seed));
            for target in [
                control,
                environment,
                frames,
                handshake,
                id,
                records,
                signature,
            ] {
                target(&input);
            }
            handshake(&[&greet(0, [seed; 16])[..], &input].concat());
        }
    }
}
