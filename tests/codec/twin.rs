//! Random values in both codecs' forms, made without either one's decoder.

use amq_protocol::types::{AMQPValue, DecimalValue, FieldTable, LongString, ShortString};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use shardmq::internals::amqp::{ArrayBuf, LongStr, ShortStr, Table, TableBuf, Value};

const NESTING_MAX: u32 = 3;

/// One of their types. Ours borrow, so `ours` leaks what they borrow from.
pub trait Twin {
    type Ours;

    fn random(rng: &mut StdRng) -> Self;
    fn ours(&self) -> Self::Ours;
}

macro_rules! same_in_both {
    ($($kind:ty),*) => {$(
        impl Twin for $kind {
            type Ours = Self;

            fn random(rng: &mut StdRng) -> Self {
                rng.random()
            }

            fn ours(&self) -> Self {
                *self
            }
        }
    )*};
}

same_in_both!(bool, u8, u16, u32, u64);

impl Twin for ShortString {
    type Ours = ShortStr<'static>;

    fn random(rng: &mut StdRng) -> Self {
        let size = *[0, 1, 2, 5, 12, 30, ShortStr::SIZE_MAX].choose(rng).unwrap();
        (0..size).map(|_| rng.random_range(' '..='~')).collect::<String>().into()
    }

    fn ours(&self) -> Self::Ours {
        ShortStr::new(leak(self.as_str().as_bytes())).unwrap()
    }
}

impl Twin for LongString {
    type Ours = LongStr<'static>;

    fn random(rng: &mut StdRng) -> Self {
        random_bytes(rng, 300).into()
    }

    fn ours(&self) -> Self::Ours {
        LongStr(leak(self.as_bytes()))
    }
}

impl Twin for FieldTable {
    type Ours = Table<'static>;

    fn random(rng: &mut StdRng) -> Self {
        random_table(rng, 0)
    }

    fn ours(&self) -> Self::Ours {
        let table: TableBuf = self.into_iter().map(|(name, value)| (name.ours(), value.ours())).collect();
        Box::leak(Box::new(table)).as_table()
    }
}

impl Twin for AMQPValue {
    type Ours = Value<'static>;

    fn random(rng: &mut StdRng) -> Self {
        random_value(rng, 0)
    }

    fn ours(&self) -> Self::Ours {
        match *self {
            Self::Boolean(value) => Value::Bool(value),
            Self::ShortShortInt(value) => Value::I8(value),
            Self::ShortShortUInt(value) => Value::U8(value),
            Self::ShortInt(value) => Value::I16(value),
            Self::ShortUInt(value) => Value::U16(value),
            Self::LongInt(value) => Value::I32(value),
            Self::LongUInt(value) => Value::U32(value),
            Self::LongLongInt(value) => Value::I64(value),
            Self::Float(value) => Value::F32(value),
            Self::Double(value) => Value::F64(value),
            Self::DecimalValue(DecimalValue { scale, value }) => Value::Decimal { scale, value },
            Self::LongString(ref text) => Value::Text(leak(text.as_bytes())),
            Self::ByteArray(ref bytes) => Value::Bytes(leak(bytes.as_slice())),
            Self::Timestamp(seconds) => Value::Timestamp(seconds),
            Self::Void => Value::Void,
            Self::FieldTable(ref table) => Value::Table(table.ours()),
            Self::FieldArray(ref values) => {
                let array: ArrayBuf = values.into_iter().map(Twin::ours).collect();
                Value::Array(Box::leak(Box::new(array)).as_array())
            }
            Self::ShortString(_) => unreachable!("RabbitMQ's tables have no short strings"),
        }
    }
}

pub fn random_bytes(rng: &mut StdRng, size_max: usize) -> Vec<u8> {
    let mut bytes = vec![0; rng.random_range(0..=size_max)];
    rng.fill(&mut bytes[..]);
    bytes
}

fn random_table(rng: &mut StdRng, depth: u32) -> FieldTable {
    let mut table = FieldTable::default();
    for _ in 0..rng.random_range(0..6) {
        table.insert(Twin::random(rng), random_value(rng, depth + 1));
    }
    table
}

fn random_value(rng: &mut StdRng, depth: u32) -> AMQPValue {
    match rng.random_range(0..if depth < NESTING_MAX { 17 } else { 15 }) {
        0 => AMQPValue::Boolean(rng.random()),
        1 => AMQPValue::ShortShortInt(rng.random()),
        2 => AMQPValue::ShortShortUInt(rng.random()),
        3 => AMQPValue::ShortInt(rng.random()),
        4 => AMQPValue::ShortUInt(rng.random()),
        5 => AMQPValue::LongInt(rng.random()),
        6 => AMQPValue::LongUInt(rng.random()),
        7 => AMQPValue::LongLongInt(rng.random()),
        8 => AMQPValue::Float(rng.random_range(-1e9..1e9)),
        9 => AMQPValue::Double(rng.random_range(-1e99..1e99)),
        10 => AMQPValue::DecimalValue(DecimalValue { scale: rng.random(), value: rng.random() }),
        11 => AMQPValue::LongString(Twin::random(rng)),
        12 => AMQPValue::ByteArray(random_bytes(rng, 20).into()),
        13 => AMQPValue::Timestamp(rng.random()),
        14 => AMQPValue::Void,
        15 => AMQPValue::FieldTable(random_table(rng, depth)),
        _ => {
            let values: Vec<_> = (0..rng.random_range(0..6)).map(|_| random_value(rng, depth + 1)).collect();
            AMQPValue::FieldArray(values.into())
        }
    }
}

fn leak(bytes: &[u8]) -> &'static [u8] {
    bytes.to_vec().leak()
}
