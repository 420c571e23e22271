// Usage: node nestjs.js URL EXCHANGE QUEUE. Prints what an application that delays its work receives, as JSON.
import "reflect-metadata";

import { AmqpConnection, RabbitMQModule, RabbitSubscribe } from "@golevelup/nestjs-rabbitmq";
import { Injectable, Module } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";

const [uri, exchange, queue] = process.argv.slice(2);
const DELAYS = [900, 300, 0];

const received = [];
let finish;
const finished = new Promise((resolve) => {
  finish = resolve;
});

class Worker {
  handle({ delay, sentAt }, message) {
    received.push({ delay, waited: Date.now() - sentAt, header: message.properties.headers["x-delay"] });
    if (received.length === DELAYS.length) finish();
  }
}
class Application {}

// Node has no syntax for decorators, so they are called.
const handler = Object.getOwnPropertyDescriptor(Worker.prototype, "handle");
RabbitSubscribe({ exchange, routingKey: "jobs.*", queue })(Worker.prototype, "handle", handler);
Injectable()(Worker);
const exchanges = [{ name: exchange, type: "x-delayed-message", options: { arguments: { "x-delayed-type": "topic" } } }];
Module({ imports: [RabbitMQModule.forRoot({ uri, exchanges })], providers: [Worker] })(Application);

const application = await NestFactory.createApplicationContext(Application, { logger: ["error"] });
const amqp = application.get(AmqpConnection);
for (const delay of DELAYS) {
  await amqp.publish(exchange, "jobs.remind", { delay, sentAt: Date.now() }, { headers: { "x-delay": delay } });
}
await finished;
await application.close();
console.log(JSON.stringify(received));
