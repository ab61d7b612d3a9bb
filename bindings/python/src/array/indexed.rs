//! Records of a `value` and its `index`, whose minimum or maximum says where it came from, as MPI_MINLOC does.

use ringfold::raw::{Format, Reduction};
use ringfold::{Element as _, Indexed, Max, Min, Operator, Reducer};

/// One of the library's `Indexed` types.
struct Known {
    value: Format,
    index: Format,
    record: Format,
    min: fn() -> Reduction,
    max: fn() -> Reduction,
}

macro_rules! known {
    ($(($value:ty, $index:ty)),*) => {
        [$(Known {
            value: <$value>::FORMAT,
            index: <$index>::FORMAT,
            record: Indexed::<$value, $index>::FORMAT,
            min: || Reducer::<Indexed<$value, $index>>::reduction(&Min),
            max: || Reducer::<Indexed<$value, $index>>::reduction(&Max),
        }),*]
    };
}

const KNOWN: [Known; 6] = known![
    (f32, i32),
    (i32, i32),
    (u32, i32),
    (f64, i64),
    (i64, i64),
    (u64, i64)
];

/// Which of the known types a record is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct IndexedType(u8);

impl IndexedType {
    /// The type whose `struct` code is like `T{f:value:i:index:}`. `format_of` reads the code of one field.
    pub fn coded(code: &[u8], format_of: &dyn Fn(&[u8]) -> Format) -> Option<Self> {
        let fields = std::str::from_utf8(code).ok()?.strip_prefix("T{")?;
        let (value, index) = fields.strip_suffix(":index:}")?.split_once(":value:")?;
        let [value, index] = [value, index].map(|code| format_of(code.as_bytes()));
        let is_it = |known: &Known| known.value == value && known.index == index;
        KNOWN.iter().position(is_it).map(|at| Self(at as u8))
    }

    pub fn format(self) -> Format {
        KNOWN[usize::from(self.0)].record
    }

    pub fn reduction(self, operator: Operator) -> Option<Reduction> {
        let known = &KNOWN[usize::from(self.0)];
        match operator {
            Operator::Min => Some((known.min)()),
            Operator::Max => Some((known.max)()),
            _ => None,
        }
    }
}
