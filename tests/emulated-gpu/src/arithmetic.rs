//! The instructions that compute one value in each lane.

use std::cmp::Ordering;

use crate::Lanes;
use crate::instruction::Opcode;

/// From up to four sources.
pub(crate) type Function = Box<dyn Fn([&Lanes; 4]) -> Lanes + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Type {
    Integer {
        bits: usize,
        is_signed: bool,
    },
    F32,
    /// It is only moved, converted and compared, with the precision of f32.
    F64,
    Tf32,
    Bf16,
    Bf16Pair,
}

impl Type {
    pub(crate) fn named(word: &str) -> Option<Self> {
        Some(match word {
            "f32" => Self::F32,
            "f64" => Self::F64,
            "tf32" => Self::Tf32,
            "bf16" => Self::Bf16,
            "bf16x2" => Self::Bf16Pair,
            "pred" => Self::Integer { bits: 1, is_signed: false },
            _ => Self::Integer {
                bits: word.strip_prefix(['b', 'u', 's'])?.parse().ok()?,
                is_signed: word.starts_with('s'),
            },
        })
    }

    pub(crate) fn bits(self) -> usize {
        match self {
            Self::Integer { bits, .. } => bits,
            Self::Bf16 => 16,
            Self::F64 => 64,
            _ => 32,
        }
    }

    /// Extends a value to 64 bits.
    pub(crate) fn widen(self, value: u64) -> u64 {
        let spare = 64 - self.bits();
        match self {
            Self::Integer { is_signed: true, .. } => ((value << spare) as i64 >> spare) as u64,
            _ => value << spare >> spare,
        }
    }

    fn integer(self, value: u64) -> i128 {
        match self {
            Self::Integer { is_signed: true, .. } => i128::from(self.widen(value) as i64),
            _ => i128::from(self.widen(value)),
        }
    }

    pub(crate) fn float(self, value: u64) -> f32 {
        f32::from_bits(match self {
            Self::Bf16 | Self::Bf16Pair => (value as u32) << 16,
            Self::F64 => (f64::from_bits(value) as f32).to_bits(),
            Self::Tf32 => value as u32 & !0x1fff,
            _ => value as u32,
        })
    }

    /// Rounds to the nearest.
    pub(crate) fn encode(self, value: f32) -> u64 {
        if self == Self::F64 {
            return f64::from(value).to_bits();
        }
        let bits = value.to_bits();
        u64::from(match self {
            Self::Bf16 | Self::Bf16Pair if value.is_nan() => 0x7fff,
            Self::Bf16 | Self::Bf16Pair => (bits + 0x7fff + (bits >> 16 & 1)) >> 16,
            Self::Tf32 if value.is_finite() => (bits + 0x1000) & !0x1fff,
            _ => bits,
        })
    }
}

fn each(compute: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Function {
    Box::new(move |[a, b, c, d]| std::array::from_fn(|lane| compute([a[lane], b[lane], c[lane], d[lane]])))
}

pub(crate) fn function(opcode: &Opcode<'_>, sources: usize) -> Option<Function> {
    let types = opcode.types();
    let kind = *types.first()?;
    Some(match opcode.0[0] {
        "mov" if sources == 1 => each(|[a, ..]| a),
        "mov" => {
            let bits = kind.bits() / sources;
            each(move |parts| (0..sources).map(|index| (parts[index] & ((1 << bits) - 1)) << (index * bits)).sum())
        }
        "selp" => each(|[a, b, is_first, _]| if is_first & 1 == 1 { a } else { b }),
        "cvta" => {
            let window = opcode.space()?.window();
            if opcode.has("to") { each(move |[a, ..]| a & !window) } else { each(move |[a, ..]| a | window) }
        }
        "cvt" => convert(opcode, kind, *types.get(1)?)?,
        "setp" if sources == 2 => compare(opcode.0[1], kind)?,
        _ if kind == Type::F64 => return None,
        _ if matches!(kind, Type::Integer { .. }) => of_integers(opcode, kind)?,
        _ => of_floats(opcode, kind)?,
    })
}

fn compare(relation: &str, kind: Type) -> Option<Function> {
    let holds_if_unordered = relation.len() == 3 && relation != "num";
    let [less, equal, greater] = match relation {
        "eq" | "equ" => [false, true, false],
        "ne" | "neu" => [true, false, true],
        "lt" | "lo" | "ltu" => [true, false, false],
        "le" | "ls" | "leu" => [true, true, false],
        "gt" | "hi" | "gtu" => [false, false, true],
        "ge" | "hs" | "geu" => [false, true, true],
        "num" => [true; 3],
        "nan" => [false; 3],
        _ => return None,
    };
    let holds = move |order| match order {
        Some(Ordering::Less) => less,
        Some(Ordering::Equal) => equal,
        Some(Ordering::Greater) => greater,
        None => holds_if_unordered,
    };
    Some(match kind {
        Type::Integer { .. } => each(move |[a, b, ..]| holds(kind.integer(a).partial_cmp(&kind.integer(b))).into()),
        _ => each(move |[a, b, ..]| holds(kind.float(a).partial_cmp(&kind.float(b))).into()),
    })
}

fn rounded_down(exact: f64) -> f32 {
    let nearest = exact as f32;
    if f64::from(nearest) > exact { nearest.next_down() } else { nearest }
}

fn rounded_to_zero(exact: f64) -> f32 {
    rounded_down(exact.abs()).copysign(exact as f32)
}

fn convert(opcode: &Opcode<'_>, to: Type, from: Type) -> Option<Function> {
    if let (Type::F32, Type::Integer { .. }, mode @ ("rm" | "rp" | "rz")) = (to, from, opcode.0[1]) {
        let round: fn(f64) -> f32 = match mode {
            "rm" => rounded_down,
            "rp" => |exact| -rounded_down(-exact),
            _ => rounded_to_zero,
        };
        return Some(each(move |[a, ..]| to.encode(round(from.integer(a) as f64))));
    }
    let round: fn(f32) -> f32 = match opcode.0[1] {
        "rni" => f32::round_ties_even,
        "rzi" => f32::trunc,
        "rmi" => f32::floor,
        "rpi" => f32::ceil,
        "sat" if to == Type::F32 => |value| if value.is_nan() { 0.0 } else { value.clamp(0.0, 1.0) },
        "rz" | "rm" | "rp" | "sat" => return None,
        _ => |value| value,
    };
    Some(match (to, from) {
        (Type::Integer { .. }, Type::Integer { .. }) => each(move |[a, ..]| to.widen(from.widen(a))),
        (Type::Integer { bits, is_signed }, _) => {
            let least = if is_signed { -(1 << (bits - 1)) } else { 0 };
            each(move |[a, ..]| (round(from.float(a)) as i128).clamp(least, least + (1 << bits) - 1) as u64)
        }
        (_, Type::Integer { .. }) => each(move |[a, ..]| to.encode(from.integer(a) as f32)),
        (Type::Bf16Pair, _) => {
            each(move |[high, low, ..]| to.encode(from.float(high)) << 16 | to.encode(from.float(low)))
        }
        _ => each(move |[a, ..]| to.encode(round(from.float(a)))),
    })
}

fn of_integers(opcode: &Opcode<'_>, kind: Type) -> Option<Function> {
    let bits = kind.bits();
    let value = move |raw| kind.integer(raw);
    Some(match opcode.0[..opcode.0.len() - 1] {
        ["add"] => each(|[a, b, ..]| a.wrapping_add(b)),
        ["sub"] => each(|[a, b, ..]| a.wrapping_sub(b)),
        ["neg"] => each(|[a, ..]| a.wrapping_neg()),
        ["and"] => each(|[a, b, ..]| a & b),
        ["or"] => each(|[a, b, ..]| a | b),
        ["xor"] => each(|[a, b, ..]| a ^ b),
        ["not"] => each(|[a, ..]| !a),
        ["mul", "lo" | "wide"] => each(move |[a, b, ..]| kind.widen(a).wrapping_mul(kind.widen(b))),
        ["mad", "lo" | "wide"] => each(move |[a, b, c, _]| kind.widen(a).wrapping_mul(kind.widen(b)).wrapping_add(c)),
        ["mul", "hi"] => each(move |[a, b, ..]| (value(a).wrapping_mul(value(b)) >> bits) as u64),
        ["div"] => each(move |[a, b, ..]| value(a).checked_div(value(b)).unwrap_or(-1) as u64),
        ["rem"] => each(move |[a, b, ..]| value(a).checked_rem(value(b)).unwrap_or(-1) as u64),
        ["abs"] => each(move |[a, ..]| value(a).unsigned_abs() as u64),
        ["min"] => each(move |[a, b, ..]| value(a).min(value(b)) as u64),
        ["max"] => each(move |[a, b, ..]| value(a).max(value(b)) as u64),
        ["shl"] => each(|[a, by, ..]| a.unbounded_shl(by as u32)),
        ["shr"] => each(move |[a, by, ..]| (value(a) >> (by as u32).min(64)) as u64),
        ["popc"] => each(move |[a, ..]| kind.widen(a).count_ones().into()),
        ["bfe"] => each(move |[a, start, length, _]| {
            let is_signed = matches!(kind, Type::Integer { is_signed: true, .. });
            Type::Integer { bits: (length as usize & 0xff).clamp(1, 64), is_signed }
                .widen(kind.widen(a) >> (start & 63))
        }),
        ["bfi"] => each(|[a, b, start, length]| {
            let field = !u64::MAX.unbounded_shl(length as u32 & 0xff) << (start & 63);
            b & !field | a << (start & 63) & field
        }),
        ["prmt"] => each(|[a, b, choices, _]| {
            let bytes = (b << 32 | a & 0xffff_ffff).to_le_bytes();
            let byte = |choice: u64| bytes[choice as usize & 7];
            let chosen = |choice: u64| if choice & 8 == 0 { byte(choice) } else { (byte(choice) as i8 >> 7) as u8 };
            u32::from_le_bytes([0, 4, 8, 12].map(|shift| chosen(choices >> shift))).into()
        }),
        _ => return None,
    })
}

fn of_floats(opcode: &Opcode<'_>, kind: Type) -> Option<Function> {
    fn apply(kind: Type, compute: impl Fn(f32, f32, f32) -> f32 + Copy + Send + Sync + 'static) -> Function {
        let one =
            move |kind: Type, [a, b, c, _]: [u64; 4]| kind.encode(compute(kind.float(a), kind.float(b), kind.float(c)));
        match kind {
            Type::F32 => each(move |values| one(Type::F32, values)),
            Type::Bf16Pair => each(move |values| one(kind, values.map(|pair| pair >> 16)) << 16 | one(kind, values)),
            _ => each(move |values| one(kind, values)),
        }
    }
    let exact = |a: f32, b: f32, c: f32| f64::from(a) * f64::from(b) + f64::from(c);
    Some(match opcode.0[..] {
        // `expf` finds its exponent by rounding down.
        ["fma", "rm", ..] => apply(kind, move |a, b, c| rounded_down(exact(a, b, c))),
        // `log1pf` finds its own by rounding to zero.
        ["add", "rz", "f32"] => apply(kind, move |a, b, _| rounded_to_zero(exact(a, 1.0, b))),
        _ if ["rm", "rp", "rz", "sat"].iter().any(|word| opcode.has(word)) => return None,
        ["fma", ..] => apply(kind, move |a, b, c| exact(a, b, c) as f32),
        ["add", ..] => apply(kind, |a, b, _| a + b),
        ["sub", ..] => apply(kind, |a, b, _| a - b),
        ["mul", ..] => apply(kind, |a, b, _| a * b),
        ["div", ..] => apply(kind, |a, b, _| a / b),
        ["min", ..] => apply(kind, |a, b, _| a.min(b)),
        ["max", ..] => apply(kind, |a, b, _| a.max(b)),
        ["neg", ..] => apply(kind, |a, _, _| -a),
        ["abs", ..] => apply(kind, |a, _, _| a.abs()),
        ["rcp", ..] => apply(kind, |a, _, _| a.recip()),
        ["sqrt", ..] => apply(kind, |a, _, _| a.sqrt()),
        ["rsqrt", ..] => apply(kind, |a, _, _| a.sqrt().recip()),
        ["ex2", ..] => apply(kind, |a, _, _| a.exp2()),
        ["lg2", ..] => apply(kind, |a, _, _| a.log2()),
        ["copysign", ..] => apply(kind, |a, b, _| b.copysign(a)),
        _ => return None,
    })
}
