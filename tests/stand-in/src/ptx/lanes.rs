//! A warp's lanes and their registers.

pub const WARP: usize = 32;

/// One register of each thread in a warp. Bits above those of an instruction's type are ignored.
pub type Lanes = [u64; WARP];

/// One bit for each lane.
pub type Mask = u32;

/// An index into a warp's registers. Constants and special registers have one too.
pub type Register = usize;

/// The carry flag of `add.cc` and its kin.
pub const CARRY: Register = 0;

pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize;
        mask &= mask.wrapping_sub(1);
        (lane < WARP).then_some(lane)
    })
}

pub fn mask_where(values: &Lanes, wanted: bool) -> Mask {
    let set = (0..WARP).fold(0, |mask, lane| mask | (values[lane] as Mask & 1) << lane);
    if wanted { set } else { !set }
}
