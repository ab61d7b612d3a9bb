//! Barriers, and instructions in which the lanes of a warp exchange values.

use super::{Argument, Decoded, Decoder, unknown, write_lanes};
use crate::ptx::{Action, Lanes, Mask, WARP, mask_where};

impl Decoder<'_> {
    pub(super) fn warp(&mut self) -> Decoded {
        self.modifiers
            .retain(|modifier| !["sync", "aligned", "cta", "b32", "pred"].contains(modifier));
        let name = self.name;
        match name {
            "bar" if self.take("warp") => Ok(vec![Action::Converge]),
            "bar" | "barrier" if self.arguments.len() == 1 => Ok(vec![Action::Barrier]),
            "shfl" => self.shuffle(),
            "vote" => self.vote(),
            "activemask" => {
                let target = self.argument(0)?.value()?;
                Ok(vec![Action::Compute(Box::new(move |registers, mask| {
                    write_lanes(&mut registers[target], &[mask.into(); WARP], mask);
                }))])
            }
            _ => unknown(),
        }
    }

    fn shuffle(&mut self) -> Decoded {
        // The source lane, from this lane, the operand and the lanes that share a segment.
        let mode = self.take_any(&["up", "down", "bfly", "idx"]);
        let source: fn(i64, i64, i64) -> i64 = match mode {
            Some("up") => |lane, b, _| lane - b,
            Some("down") => |lane, b, _| lane + b,
            Some("bfly") => |lane, b, _| lane ^ b,
            Some(_) => |lane, b, segment| lane & segment | b & !segment,
            None => return unknown(),
        };
        let (upwards, targets, [a, b, c, _members]) = (
            mode == Some("up"),
            self.argument(0)?.values()?,
            self.sources()?,
        );
        let exchange = move |registers: &mut [Lanes], mask| {
            let mut results = [registers[a], [0; WARP]];
            for lane in 0..WARP {
                let (b, c) = (registers[b][lane] as i64 & 31, registers[c][lane] as i64);
                let segment = c >> 8 & 31;
                let (from, limit) = (
                    source(lane as i64, b, segment),
                    lane as i64 & segment | c & 31 & !segment,
                );
                if if upwards {
                    from >= limit
                } else {
                    from <= limit
                } {
                    (results[0][lane], results[1][lane]) = (registers[a][from as usize], 1);
                }
            }
            targets
                .iter()
                .zip(&results)
                .for_each(|(&target, result)| write_lanes(&mut registers[target], result, mask));
        };
        Ok(vec![Action::Converge, Action::Compute(Box::new(exchange))])
    }

    fn vote(&mut self) -> Decoded {
        let tally: fn(Mask, Mask) -> Mask = match self.take_any(&["all", "any", "uni", "ballot"]) {
            Some("all") => |ayes, voters| (ayes == voters).into(),
            Some("any") => |ayes, _| (ayes != 0).into(),
            Some("uni") => |ayes, voters| (ayes == 0 || ayes == voters).into(),
            Some(_) => |ayes, _| ayes,
            None => return unknown(),
        };
        let (target, members) = (self.argument(0)?.value()?, self.argument(2)?.value()?);
        let (predicate, wanted) = match self.argument(1)? {
            Argument::Not(predicate) => (*predicate, false),
            other => (other.value()?, true),
        };
        let count = move |registers: &mut [Lanes], mask: Mask| {
            let ayes = mask_where(&registers[predicate], wanted);
            let results = registers[members]
                .map(|members| members as Mask & mask)
                .map(|v| tally(ayes & v, v).into());
            write_lanes(&mut registers[target], &results, mask);
        };
        Ok(vec![Action::Converge, Action::Compute(Box::new(count))])
    }
}
