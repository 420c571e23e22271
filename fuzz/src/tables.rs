//! Field tables, and the properties and methods that carry them.
//!
//! Whatever decodes must encode to something equal, and be safe to declare with, to store and to route by.

use std::sync::Arc;

use shardmq::internals::{
    amqp::{ArrayBuf, Frame, Method, Properties, ShortStr, Table, TableBuf, Value},
    catalog::{Binding, Change, Command, Destination, ExchangeSpec, Policy, PolicyKind, QueueSpec, Record, Scope},
    endpoint::BrokerHeaders,
    routing::{Copies, ExchangeKind, Routing},
};

use super::{broker, content, input::Input};

/// Gives the number of entries in the table.
pub fn run(bytes: &[u8]) -> usize {
    let input = &mut Input(bytes);
    let (kind, known) = (input.pick(&ExchangeKind::ALL), content::table(input));
    if let Ok(method) = Method::decode(input.0) {
        let frame = content::frame(1, &method);
        let payload = Frame::take(&mut &frame[..], usize::MAX).unwrap().unwrap().payload;
        assert_eq!(Method::decode(payload), Ok(method));
    }
    if let Ok(properties) = Properties::decode(input.0) {
        assert_eq!(properties.to_bytes(), input.0);
    }
    let table: TableBuf = known.as_table().iter().chain(Table::parse(input.0).unwrap_or_default().iter()).collect();
    let Ok(table) = table.as_table().checked() else { return 0 };

    // As text, in which a NaN equals itself.
    let text = format!("{table:?}");
    assert_eq!(format!("{:?}", rebuilt(table).as_table().checked().unwrap()), text);
    let sorted = table.sorted();
    assert!(sorted.as_table().iter().map(|(name, _)| name).is_sorted());
    assert_eq!(sorted.as_table().iter().count(), table.iter().count());
    declare_and_route(kind, table);
    table.iter().count()
}

/// Reads and writes every value, however deep.
fn rebuilt(table: Table<'_>) -> TableBuf {
    fn rebuild(value: Value<'_>, take: &mut dyn FnMut(Value<'_>)) {
        match value {
            Value::Table(table) => take(Value::Table(rebuilt(table).as_table())),
            Value::Array(values) => {
                let mut array = ArrayBuf::default();
                values.iter().for_each(|value| rebuild(value, &mut |value| array.push(value)));
                take(Value::Array(array.as_array()));
            }
            plain => take(plain),
        }
    }
    let mut copy = TableBuf::default();
    table.iter().for_each(|(name, value)| rebuild(value, &mut |value| copy.push(name, value)));
    copy
}

fn declare_and_route(kind: ExchangeKind, table: Table<'_>) {
    let (vhost, arguments, durable, auto_delete) = (|| "/".into(), || table.sorted(), true, false);
    let without_prefix = |name: ShortStr<'_>| name.as_bytes().starts_with(b"x-").then(|| name.as_bytes()[2..].to_vec());
    let mut definition = TableBuf::default();
    for (name, value) in table.iter().filter_map(|(name, value)| Some((without_prefix(name)?, value))) {
        definition.push(ShortStr::new(&name).unwrap(), value);
    }
    let (name, pattern, scope) = ("p".into(), String::new(), Scope::All);
    let policy = Policy { vhost: vhost(), name, kind: PolicyKind::User, pattern, scope, priority: 0, definition };
    let queue =
        QueueSpec { vhost: vhost(), name: "q".into(), durable, auto_delete, owner: None, arguments: arguments() };
    let exchange = ExchangeSpec {
        vhost: vhost(),
        name: "x".into(),
        kind,
        durable,
        auto_delete,
        internal: false,
        arguments: arguments(),
    };
    let destination = Destination::Queue("a".into());
    let binding = Binding { source: "x".into(), destination, routing_key: "1".into(), arguments: arguments() };
    let commands = [
        Command::Put(Record::Policy(Arc::new(policy))),
        Command::DeclareQueue(Arc::new(queue)),
        Command::DeclareExchange(exchange),
        Command::Bind { vhost: vhost(), binding: Arc::new(binding) },
    ];

    let (mut catalog, mut changes) = (broker::catalog(), Vec::new());
    let mut restored = catalog.clone();
    commands.iter().for_each(|command| drop(catalog.apply(command, &mut changes)));
    for change in changes {
        let Change::Save(record) = change else { panic!("nothing was deleted") };
        restored.restore(Record::decode(&record.encode()).unwrap()).unwrap();
    }

    let copies = Copies::of(table).unwrap_or_default();
    let encoded = Properties { headers: Some(table), ..Properties::default() }.to_bytes();
    assert!(copies.is_empty() || BrokerHeaders::find(&encoded).unwrap().1.is_some());
    let key = ShortStr::truncated("1");
    let message = Routing { key, copies: &copies.keys, headers: table, properties: &[0, 0], serial: 0 };
    let [before, after] = [catalog, restored].map(|catalog| {
        let (vhost, mut queues) = (catalog.vhost(&vhost()).unwrap(), Vec::new());
        vhost.route(vhost.find_exchange(ShortStr::truncated("x")), &message, &mut queues);
        queues
    });
    assert_eq!(before, after, "a restart changes the route");
}
