//! Barriers, and instructions in which the lanes of a warp exchange values.

use super::{Argument, Decoded, Decoder, unknown, write_lanes};
use crate::ptx::kernel::{Action, Barrier, Reduction};
use crate::ptx::lanes::{Lanes, Mask, WARP, lanes, mask_where};
use crate::ptx::number::Int;

impl Decoder<'_> {
    pub(super) fn warp(&mut self) -> Decoded {
        let name = self.name;
        let aligned = self.take("aligned") || name == "bar";
        self.modifiers
            .retain(|modifier| !["sync", "cta", "b32", "u32", "pred"].contains(modifier));
        match name {
            "bar" if self.take("warp") => Ok(vec![Action::Converge(self.argument(0)?.value()?)]),
            "bar" | "barrier" => self.barrier(aligned),
            "redux" => self.reduce_lanes(),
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

    fn barrier(&mut self, aligned: bool) -> Decoded {
        let waits = !self.take("arrive");
        let mut reduction = None;
        if self.take("red") {
            let result: fn(u32, u32) -> u32 = match self.take_any(&["popc", "and", "or"]) {
                Some("popc") => |in_favour, _| in_favour,
                Some("and") => |in_favour, voters| (in_favour == voters).into(),
                Some(_) => |in_favour, _| (in_favour > 0).into(),
                None => return unknown(),
            };
            let target = self.argument(0)?.value()?;
            self.arguments.remove(0);
            let vote = self
                .arguments
                .pop()
                .ok_or("too few operands")?
                .predicate()?;
            reduction = Some(Reduction {
                target,
                vote,
                result,
            });
        }
        Ok(vec![Action::Barrier(Barrier {
            id: self.argument(0)?.value()?,
            threads: self.arguments.get(1).map(Argument::value).transpose()?,
            waits,
            aligned,
            reduction,
        })])
    }

    fn reduce_lanes(&mut self) -> Decoded {
        let int = Int::new(32, self.take("s32"));
        let combine: fn(i128, i128) -> i128 =
            match self.take_any(&["add", "min", "max", "and", "or", "xor"]) {
                Some("add") => |a, b| a + b,
                Some("min") => i128::min,
                Some("max") => i128::max,
                Some("and") => |a, b| a & b,
                Some("or") => |a, b| a | b,
                Some(_) => |a, b| a ^ b,
                None => return unknown(),
            };
        let target = self.argument(0)?.value()?;
        let [source, members] = self.sources()?;
        let reduce = move |registers: &mut [Lanes], mask: Mask| {
            let results = registers[members].map(|members| {
                let values =
                    lanes(members as Mask & mask).map(|lane| int.value(registers[source][lane]));
                values.reduce(combine).unwrap_or(0) as u64
            });
            write_lanes(&mut registers[target], &results, mask);
        };
        Ok(vec![
            Action::Converge(members),
            Action::Compute(Box::new(reduce)),
        ])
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
        let upwards = mode == Some("up");
        let targets = self.argument(0)?.values()?;
        let [a, b, c, members] = self.sources()?;
        let exchange = move |registers: &mut [Lanes], mask| {
            let mut results = [registers[a], [0; WARP]];
            for lane in 0..WARP {
                let b = registers[b][lane] as i64 & 31;
                let c = registers[c][lane] as i64;
                let segment = c >> 8 & 31;
                let from = source(lane as i64, b, segment);
                let limit = lane as i64 & segment | c & 31 & !segment;
                let in_range = if upwards {
                    from >= limit
                } else {
                    from <= limit
                };
                if in_range {
                    results[0][lane] = registers[a][from as usize];
                    results[1][lane] = 1;
                }
            }
            targets
                .iter()
                .zip(&results)
                .for_each(|(&target, result)| write_lanes(&mut registers[target], result, mask));
        };
        Ok(vec![
            Action::Converge(members),
            Action::Compute(Box::new(exchange)),
        ])
    }

    fn vote(&mut self) -> Decoded {
        let tally: fn(Mask, Mask) -> Mask = match self.take_any(&["all", "any", "uni", "ballot"]) {
            Some("all") => |in_favour, voters| (in_favour == voters).into(),
            Some("any") => |in_favour, _| (in_favour != 0).into(),
            Some("uni") => |in_favour, voters| (in_favour == 0 || in_favour == voters).into(),
            Some(_) => |in_favour, _| in_favour,
            None => return unknown(),
        };
        let target = self.argument(0)?.value()?;
        let members = self.argument(2)?.value()?;
        let (predicate, wanted) = self.argument(1)?.predicate()?;
        let count = move |registers: &mut [Lanes], mask: Mask| {
            let in_favour = mask_where(&registers[predicate], wanted);
            let results = registers[members]
                .map(|members| members as Mask & mask)
                .map(|v| tally(in_favour & v, v).into());
            write_lanes(&mut registers[target], &results, mask);
        };
        Ok(vec![
            Action::Converge(members),
            Action::Compute(Box::new(count)),
        ])
    }
}
