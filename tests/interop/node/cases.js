// Usage: node cases.js CASE URL QUEUE QUEUE EXCHANGE EXCHANGE. The caller removes the queues and exchanges.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";

import amqp from "amqplib";

const [name, url, queue, otherQueue, exchange, otherExchange] = process.argv.slice(2);
const text = (message) => message.content.toString();

async function until(condition) {
  for (;;) {
    const result = await condition();
    if (result) return result;
    await sleep(10);
  }
}

const get = (channel, from, noAck = true) => until(() => channel.get(from, { noAck }));

// Starts a consumer; gives the array that its deliveries are added to.
async function collect(channel, from, options = { noAck: true }) {
  const messages = [];
  await channel.consume(from, (message) => messages.push(message), options);
  return messages;
}

const cases = {
  async workQueue(channel) {
    await channel.assertQueue(queue);
    const bodies = Array.from({ length: 1000 }, (_, n) => `${n}`);
    for (const body of bodies) channel.sendToQueue(queue, Buffer.from(body), { persistent: true });
    await channel.waitForConfirms();
    await channel.prefetch(10);
    const received = [];
    await channel.consume(queue, (message) => {
      received.push(text(message));
      channel.ack(message);
    });
    await until(() => received.length >= bodies.length);
    assert.deepEqual(received, bodies);
  },

  async propertiesAndLargeBody(channel) {
    await channel.assertQueue(queue);
    const headers = {
      text: "ü",
      numbers: [-1, 300, 70000, 2 ** 40, 1.5],
      bytes: Buffer.from([0, 255]),
      nested: { yes: true, nothing: null },
      time: { "!": "timestamp", value: 1700000000 },
    };
    const properties = { headers, contentType: "a/b", correlationId: "c", messageId: "m", timestamp: 17, priority: 3 };
    const body = randomBytes(1 << 20);
    channel.sendToQueue(queue, body, properties);
    const message = await get(channel, queue);
    assert.ok(message.content.equals(body));
    for (const [key, value] of Object.entries(properties)) assert.deepEqual(message.properties[key], value);
  },

  async exchangeBindingAndCopies(channel) {
    await channel.assertExchange(exchange, "topic");
    await channel.assertExchange(otherExchange, "fanout", { internal: true });
    await channel.bindExchange(otherExchange, exchange, "order.#");
    await channel.assertQueue(queue);
    await channel.bindQueue(queue, otherExchange, "");
    channel.publish(exchange, "other", Buffer.from("copy"), { CC: "nobody", BCC: "order.new" });
    const message = await get(channel, queue);
    assert.equal(message.fields.routingKey, "other");
    assert.deepEqual(message.properties.headers, { CC: ["nobody"] });
  },

  async mandatoryReturn(channel) {
    const returned = once(channel, "return");
    channel.sendToQueue(queue, Buffer.from("lost"), { mandatory: true });
    const [message] = await returned;
    assert.deepEqual([message.fields.replyCode, text(message)], [312, "lost"]);
    await channel.waitForConfirms();
  },

  async retryThroughDeadLetters(channel) {
    await channel.assertQueue(queue, { deadLetterExchange: "", deadLetterRoutingKey: otherQueue });
    await channel.assertQueue(otherQueue, { messageTtl: 20, deadLetterExchange: "", deadLetterRoutingKey: queue });
    channel.sendToQueue(queue, Buffer.from("job"));
    for (let round = 0; round < 2; round++) channel.nack(await get(channel, queue, false), false, false);
    const deaths = (await get(channel, queue)).properties.headers["x-death"];
    assert.deepEqual(
      deaths.map((death) => [death.queue, death.reason, death.count, death.time["!"]]),
      [
        [otherQueue, "expired", 2, "timestamp"],
        [queue, "rejected", 2, "timestamp"],
      ],
    );
  },

  async prioritiesAndOverflow(channel) {
    await channel.assertQueue(queue, { maxPriority: 5, maxLength: 3, arguments: { "x-overflow": "reject-publish" } });
    const send = (priority) =>
      new Promise((done) => channel.sendToQueue(queue, Buffer.from(`${priority}`), { priority }, (nack) => done(!nack)));
    for (const priority of [1, 5, 3]) assert.equal(await send(priority), true);
    assert.equal(await send(4), false);
    for (const body of ["5", "3", "1"]) assert.equal(text(await get(channel, queue)), body);
  },

  async rpc(channel, connection) {
    const server = await connection.createChannel();
    await server.assertQueue(queue);
    await server.consume(queue, (request) => {
      const { replyTo, correlationId } = request.properties;
      server.sendToQueue(replyTo, Buffer.from(text(request).toUpperCase()), { correlationId });
      server.ack(request);
    });
    const own = await channel.assertQueue("", { exclusive: true });
    for (const replyTo of [own.queue, "amq.rabbitmq.reply-to"]) {
      const replies = await collect(channel, replyTo);
      channel.sendToQueue(queue, Buffer.from("ping"), { replyTo, correlationId: replyTo });
      const reply = await until(() => replies[0]);
      assert.deepEqual([text(reply), reply.properties.correlationId], ["PING", replyTo]);
    }
  },

  async quorumRedelivery(channel) {
    await channel.assertQueue(queue, { arguments: { "x-queue-type": "quorum" } });
    const messages = await collect(channel, queue, { noAck: false });
    channel.sendToQueue(queue, Buffer.from("job"));
    channel.reject(await until(() => messages[0]), true);
    const again = await until(() => messages[1]);
    assert.deepEqual([again.fields.redelivered, again.properties.headers["x-delivery-count"]], [true, 1]);
  },

  async errorsAndCancellation(channel, connection) {
    const doomed = await connection.createChannel();
    doomed.on("error", () => {});
    await assert.rejects(doomed.checkQueue(queue), { code: 404, message: /NOT_FOUND/ });
    await channel.assertQueue(queue);
    const messages = await collect(channel, queue);
    await channel.deleteQueue(queue);
    await until(() => messages.length);
    assert.deepEqual(messages, [null]);
  },
};

const connection = await amqp.connect(url);
await cases[name](await connection.createConfirmChannel(), connection);
await connection.close();
console.log("passed");
