//! A quick and a slow worker share a queue: first in strict turns, then by who is free.
//!
//! Run it with `cargo run --example work_queue`. `AMQP_URL` names the broker, if that is not the local one.

use std::time::{Duration, Instant};

use shardmq::client::{Connection, Error, Message, Queue, Result};
use tokio::{sync::mpsc, time::sleep};

const JOBS: usize = 10;
const WORKERS: [(&str, Duration); 2] = [("quick", Duration::from_millis(10)), ("slow", Duration::from_millis(200))];

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").unwrap_or("amqp://localhost".into());
    let connection = Connection::open(&url).await?;

    println!("round-robin: with no prefetch limit, the workers get jobs in turn, busy or not");
    share_jobs(&connection, 0).await?;

    println!("fair dispatch: with a prefetch of 1, a worker gets a job only when it is free");
    share_jobs(&connection, 1).await?;

    connection.close().await
}

async fn share_jobs(connection: &Connection, prefetch: u16) -> Result<()> {
    let channel = connection.channel().await?;
    let queue = channel.declare_queue(Queue::temporary()).await?.name;
    channel.set_prefetch(prefetch).await?;

    let (report, mut reports) = mpsc::unbounded_channel();
    let mut workers = Vec::new();
    for (name, time_per_job) in WORKERS {
        let report = report.clone();
        workers.push(channel.consume(&queue).await?.spawn(1, move |job| {
            let report = report.clone();
            async move {
                sleep(time_per_job).await;
                let line = format!("{name} did {}", job.text());
                // The ack comes after the work, so that no job is lost if the worker dies.
                job.ack()?;
                report.send(line).ok();
                Ok::<_, Error>(())
            }
        }));
    }
    drop(report);

    let start = Instant::now();
    for number in 1..=JOBS {
        channel.publish(Message::to_queue(&queue, &format!("job {number}"))).await?;
    }
    for _ in 0..JOBS {
        let Some(line) = reports.recv().await else { break };
        println!("  {line}");
    }
    println!("  finished in {:.0?}", start.elapsed());

    for worker in workers {
        worker.stop().await?;
    }
    Ok(())
}
