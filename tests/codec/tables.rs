//! Field tables, with every type of value.

use std::collections::BTreeSet;

use amq_protocol::types::{AMQPValue, FieldTable, generation::gen_field_table};
use shardmq::internals::amqp::{DecodeError, Table, Value};

use super::{for_seeds, twin::Twin};

#[test]
fn tables_are_written_alike_and_read_back_value_by_value() {
    let mut letters = BTreeSet::new();
    for_seeds(500, |rng| {
        let theirs = FieldTable::random(rng);
        let bytes = gen_field_table(&theirs)(Vec::new().into()).unwrap().write;
        let parsed = Table::parse(&bytes[size_of::<u32>()..]).unwrap();
        // Our tables are equal when their bytes are, so this checks our writing.
        assert_eq!(parsed, theirs.ours());
        letters.extend(theirs.into_iter().map(|(_, value)| value.get_type().get_id()));
        assert_reads_as(Value::Table(parsed), &AMQPValue::FieldTable(theirs));
    });
    assert_eq!(letters, "tbBsuIilfdDSxTAFV".chars().collect(), "the seeds must reach every type");
}

#[test]
fn endless_nesting_is_refused_before_the_stack_runs_out() {
    const LEVEL_SIZE: u32 = 6;
    let mut entries = Vec::new();
    for levels_inside in (0..100_000).rev() {
        entries.extend(b"\0F");
        entries.extend(u32::to_be_bytes(levels_inside * LEVEL_SIZE));
    }
    assert_eq!(Table::parse(&entries), Err(DecodeError::NestedTooDeep));
}

fn assert_reads_as(ours: Value<'_>, theirs: &AMQPValue) {
    match (ours, theirs) {
        (Value::Table(ours), AMQPValue::FieldTable(theirs)) => {
            let names: Vec<_> = theirs.inner().keys().map(|name| name.as_str()).collect();
            assert_eq!(Vec::from_iter(ours.iter().map(|(name, _)| name)), names);
            for (name, value) in theirs {
                assert_reads_as(ours.get(name.as_str()).unwrap(), value);
            }
        }
        (Value::Array(ours), AMQPValue::FieldArray(theirs)) => {
            assert_eq!(ours.iter().count(), theirs.len());
            ours.iter().zip(theirs).for_each(|(ours, theirs)| assert_reads_as(ours, theirs));
        }
        _ => assert_eq!(ours, theirs.ours()),
    }
}
