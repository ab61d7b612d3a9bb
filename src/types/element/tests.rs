use half::f16;

use super::*;

#[test]
fn fp8_decodes_as_the_oracle_does() {
    for code in 0..=255 {
        let e4m3 = (
            F8E4M3::from_bits(code).to_f32(),
            float8::F8E4M3::from_bits(code).to_f32(),
        );
        let e5m2 = (
            F8E5M2::from_bits(code).to_f32(),
            f16::from_bits(u16::from(code) << 8).to_f32(),
        );
        for (ours, theirs) in [e4m3, e5m2] {
            assert!(
                ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(),
                "{code:#x}"
            );
        }
    }
    assert_eq!(
        (F8E4M3::MAX.to_f32(), F8E5M2::MAX.to_f32()),
        (448.0, 57344.0)
    );
}

#[test]
fn fp8_rounds_and_saturates_as_the_oracle_does() {
    for value in
        (0..=0xffff).flat_map(|high| [0, 1, 0xffff].map(|low| f32::from_bits(high << 16 | low)))
    {
        let ours = (F8E4M3::from_f32(value), F8E5M2::from_f32(value));
        if value.is_nan() {
            assert!(ours.0.to_f32().is_nan() && ours.1.to_f32().is_nan());
            continue;
        }
        assert_eq!(
            ours.0.to_bits(),
            float8::F8E4M3::from_f32(value).to_bits(),
            "{value:e}"
        );
        assert_eq!(
            ours.1.to_bits(),
            float8::F8E5M2::from_f32(value).to_bits(),
            "{value:e}"
        );
    }
    assert_eq!(F8E5M2::from_f32(f32::NEG_INFINITY).to_f32(), -57344.0);
}

#[test]
fn only_values_that_would_round_are_wide() {
    let widths = |reduction: Reduction, format| {
        [Form::Term, Form::Partial, Form::Complete].map(|form| reduction.width(format, form))
    };
    assert_eq!(
        widths(Reduction::Builtin(Operator::Mean), f16::FORMAT),
        [2, 4, 2]
    );
    assert_eq!(
        widths(Reduction::Builtin(Operator::Max), f16::FORMAT),
        [2, 2, 2]
    );
    assert_eq!(
        widths(PreMulSum(F8E4M3::MAX).reduction(), F8E4M3::FORMAT),
        [4, 4, 1]
    );
    assert_eq!(widths(PreMulSum(3_i16).reduction(), i16::FORMAT), [2, 2, 2]);
    assert_eq!(
        widths(Custom::commutative(f16::max).reduction(), f16::FORMAT),
        [2, 2, 2]
    );
}

#[test]
fn order_shows_in_float_arithmetic_and_custom_reducers() {
    assert!(Reduction::Builtin(Operator::Product).order_shows(f64::FORMAT));
    assert!(!Reduction::Builtin(Operator::Min).order_shows(f64::FORMAT));
    assert!(!PreMulSum(2_u8).reduction().order_shows(u8::FORMAT));
    assert!(
        Custom::commutative(u8::max)
            .reduction()
            .order_shows(u8::FORMAT)
    );
    // SAFETY: the snippet is never compiled.
    let ordered = unsafe { Custom::ordered(u8::max).with_cuda("…") };
    assert!(!ordered.reduction().commutes());
}

#[test]
fn misuse_is_refused_with_its_cause() {
    let builtin = Reduction::Builtin;
    for (reduction, format, message) in [
        (
            builtin(Operator::BitXor),
            f32::FORMAT,
            "\"xor\" cannot reduce f32: it needs integers or bool",
        ),
        (
            builtin(Operator::Mean),
            bool::FORMAT,
            "cannot reduce bool: it needs integers or floats",
        ),
        (
            builtin(Operator::Sum),
            <[u8; 3]>::FORMAT,
            "3-byte struct: only a custom reducer",
        ),
        (builtin(Operator::Custom), u8::FORMAT, "it needs a function"),
        (
            builtin(Operator::PreMulSum),
            u8::FORMAT,
            "it needs a factor",
        ),
        (
            PreMulSum(1.0_f64).reduction(),
            f32::FORMAT,
            "cannot reduce f32: it was made for f64",
        ),
        (
            Custom::commutative(bool::max).reduction(),
            u8::FORMAT,
            "cannot reduce u8: it was made for bool",
        ),
        (
            CustomReduction::new(true).into(),
            u8::FORMAT,
            "neither a host function nor CUDA source",
        ),
    ] {
        let error = reduction.check(format).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    assert!(
        Format::opaque(0).is_err()
            && Format::opaque(4097).is_err()
            && Format::opaque(65537).is_err()
    );
    assert_eq!(Format::opaque(4096), Ok(<[u8; 4096]>::FORMAT));
    assert!(
        Factor::from_bytes(f32::FORMAT, &[0; 8]).is_err()
            && Factor::from_bytes(bool::FORMAT, &[1]).is_err()
    );
    assert_eq!(
        Factor::from_bytes(i16::FORMAT, &(-2_i16).to_ne_bytes()),
        Ok(Factor::new(-2_i16))
    );
    assert_eq!(Factor::new(-2_i16).value(), FactorValue::Host(0xfffe));
}
