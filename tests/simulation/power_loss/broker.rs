//! One run of the broker's queues and store. What its threads would do is done in steps, in any order.

use std::{collections::VecDeque, sync::Arc};

use shardmq::internals::{
    broker::Queues,
    catalog::{Catalog, Command, Record},
    mail::{Batch, Event, Outbox, Request},
    model::{ChannelAddress, Message, QueueAddress, ShardId, Timestamp},
    queue::QueueReport,
    server,
    store::{self, Disk, Job, JobQueue, JournalSeries, JournalWriter, Limits, LogId, Report, StoreError, SyncMode},
};
use shardmq_shards::Placement;

use crate::{coverage::Coverage, disk::SimulatedDisk, process::SpaceWatch};

#[derive(Clone, Copy)]
pub struct Settings {
    pub run: u64,
    pub shard_count: ShardId,
    pub sync: SyncMode,
    pub limits: Limits,
}

pub struct Broker {
    pub catalog: Catalog,
    pub now: Timestamp,
    /// For the client, each with the messages that it delivers.
    pub events: VecDeque<(ChannelAddress, Event, Vec<Message>)>,
    pub coverage: Coverage,
    disk: SimulatedDisk,
    space: SpaceWatch,
    shards: Vec<Shard>,
    catalog_commands: Vec<Command>,
}

struct Shard {
    queues: Queues,
    outbox: Outbox,
    series: JournalSeries,
    journal: JournalWriter,
    jobs: JobQueue,
    reports: VecDeque<Report>,
}

impl Broker {
    /// The catalog is a database of its own, so it is taken to keep every durable queue of the `last` run.
    pub fn start(disk: &SimulatedDisk, last: &Catalog, settings: Settings, now: Timestamp) -> Result<Self, StoreError> {
        let Settings { run, shard_count, sync, limits } = settings;
        let mut catalog = Catalog::new(Placement::new(shard_count));
        last.records().filter(|it| matches!(it, Record::Queue { .. })).for_each(|it| catalog.restore(it).unwrap());
        catalog.reserve_queue_ids(last.next_queue_id());

        let (recovered, takeover) = server::recover(disk, &catalog, shard_count.into())?;
        let space = SpaceWatch::open(disk, shard_count.into());
        takeover.run(disk)?;
        let shards = recovered.into_iter().zip(0..).map(|(recovered, shard)| {
            let series = JournalSeries { incarnation: run, shard };
            Shard {
                queues: Queues::new(shard, limits, recovered, &catalog, Default::default()),
                outbox: Outbox::new(shard, shard_count.into()),
                series,
                journal: JournalWriter::new(Arc::new(disk.clone()), series, sync),
                jobs: JobQueue::default(),
                reports: VecDeque::new(),
            }
        });
        let (shards, disk, coverage) = (shards.collect(), disk.clone(), Coverage::default());
        let mut broker =
            Self { catalog, now, events: VecDeque::new(), coverage, disk, space, shards, catalog_commands: Vec::new() };
        broker.measure_space();
        Ok(broker)
    }

    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    pub fn address_of(&self, queue: u64) -> QueueAddress {
        self.catalog.queue_addresses().find(|address| address.id() == queue).expect("the queue exists")
    }

    pub fn resident(&mut self) -> usize {
        self.shards.iter_mut().map(|shard| shard.queues.store().resident).sum()
    }

    pub fn report(&self, queue: u64) -> QueueReport {
        let address = self.address_of(queue);
        self.shards[usize::from(address.shard())].queues.report(address, self.now).unwrap_or_default()
    }

    pub fn has_halted(&self) -> bool {
        self.disk.has_halted()
    }

    /// Lets the journal take one step, when that is due. Returns false once the disk has halted.
    pub fn await_journal(&mut self, index: usize) -> bool {
        let shard = &self.shards[index];
        if shard.journal.is_failing() {
            self.now = self.now.max(shard.journal.deadline().unwrap_or_default());
        }
        self.write_journal(index);
        self.take_reports(index);
        !self.disk.has_halted()
    }

    pub fn has_failing_journal(&self) -> bool {
        self.shards.iter().any(|shard| shard.journal.is_failing())
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.shards
            .iter()
            .flat_map(|shard| [shard.queues.deadline(), shard.journal.deadline(), shard.jobs.deadline()])
            .chain([self.space.deadline()])
            .flatten()
            .min()
    }

    pub fn request(&mut self, shard: ShardId, request: Request) {
        let mut batch = Batch::default();
        batch.requests.push(request);
        self.handle(shard.into(), &mut batch);
    }

    pub fn send(&mut self, mut outbox: Outbox) {
        outbox.take_batches().for_each(|(shard, mut batch)| self.handle(shard.into(), &mut batch));
    }

    /// Gives the ids of the queues that are now deleted for good.
    pub fn commit_catalog(&mut self) -> Vec<u64> {
        let deleted = self.catalog_commands.drain(..).map(|command| {
            self.catalog.apply(&command, &mut Vec::new()).unwrap();
            let Command::DeleteQueue(address) = command else { panic!("queues ask only for their deletion") };
            address.id()
        });
        deleted.collect()
    }

    /// Does nothing to a queue that is transient, or converted already.
    pub fn convert(&mut self, queue: u64) {
        let (earlier, address) = (self.catalog.clone(), self.address_of(queue));
        let spec = &earlier.queue(address).expect("the queue exists").spec;
        let command = Command::ConvertQueue { vhost: spec.vhost.clone(), name: spec.name.clone() };
        assert_eq!(self.catalog.apply(&command, &mut Vec::new()).is_ok(), address.is_durable());
        let Shard { queues, outbox, .. } = &mut self.shards[usize::from(address.shard())];
        queues.follow_conversions(&earlier, &self.catalog, outbox, self.now);
        self.handle(address.shard().into(), &mut Batch::default());
    }

    pub fn is_converting(&self, queue: u64) -> bool {
        let address = self.address_of(queue);
        self.shards[usize::from(address.shard())].queues.is_converting(address)
    }

    pub fn take_reports(&mut self, index: usize) {
        self.measure_space();
        let Shard { queues, outbox, reports, .. } = &mut self.shards[index];
        reports.drain(..).for_each(|report| queues.take_report(report, &self.catalog, outbox, self.now));
        self.end_turn(index);
    }

    pub fn write_journal(&mut self, index: usize) {
        let (shard, was_running) = (&mut self.shards[index], !self.disk.has_halted());
        let result = shard.journal.work(self.now);
        self.coverage.count_if(result.is_err() && !self.disk.has_halted(), "failed journal write");
        self.coverage.count_if(was_running && self.disk.has_halted(), "halt in a journal write");
        self.coverage
            .count_if(was_running && self.disk.has_halted() && self.disk.reserve().is_in_use(), "halt in a spare");
        self.coverage
            .count_if(matches!(result, Ok(Some(Report::JournaledWithoutMessages { .. }))), "messages waited for space");
        self.coverage.count_if(matches!(result, Ok(Some(Report::CopiesRefused))), "copies refused");
        if result.is_err() || matches!(result, Ok(Some(Report::JournaledWithoutMessages { .. }))) {
            trace!("the journal of shard {index} refuses a write");
        }
        shard.reports.extend(result.ok().flatten().filter(|_| !self.disk.has_halted()));
    }

    /// Gives whether there was one.
    pub fn run_job(&mut self, index: usize) -> bool {
        let shard = &mut self.shards[index];
        let Some(job) = shard.jobs.pop(&self.disk, self.now).filter(|_| !self.disk.has_halted()) else { return false };
        if let Job::Load { id, .. } = &job {
            self.coverage.count_if(LogId::of(id.first).has_delayed_messages(), "load of delayed messages");
        }
        let (done, halted) = match job {
            Job::Write { .. } => ("segment write", "halt in a segment write"),
            Job::WritePack { .. } => ("pack write", "halt in a pack write"),
            Job::Shrink { .. } => ("sparse rewrite", "halt in a sparse rewrite"),
            Job::Persist { id, .. } if id.durable => ("converted segment", "halt in a conversion"),
            Job::Persist { .. } => ("converted spill", "halt in a conversion"),
            Job::Load { .. } => ("load", "halt in a load"),
            Job::Remove(_) | Job::RemoveUnfinished(_) | Job::Purge(_) => ("removal", "halt in a removal"),
            Job::Retire { .. } => ("checkpoint", "halt in a checkpoint"),
        };
        let is_full = self.disk.free() == 0;
        let (report, error) = job.run(&self.disk, shard.series);
        self.coverage.count_if(is_full && error.is_none() && done == "sparse rewrite", "rewrite on a full disk");
        self.coverage.count_if(is_full && error.is_none() && done == "checkpoint", "checkpoint on a full disk");
        assert!(!error.as_ref().is_some_and(StoreError::is_damage), "a job found damage: {error:?}");
        self.coverage.count(if self.disk.has_halted() { halted } else { done });
        self.coverage.count_if(error.is_some() && !self.disk.has_halted(), "failed job");
        shard.reports.extend(report.filter(|_| !self.disk.has_halted()));
        true
    }

    /// Does all the work that needs no time to pass.
    pub fn catch_up(&mut self) {
        for index in 0..self.shards.len() {
            for turn in 0.. {
                assert!(turn < 10_000, "disk work never ends: {:?}", self.coverage);
                self.take_reports(index);
                self.write_journal(index);
                while self.run_job(index) {}
                if self.shards[index].reports.is_empty() {
                    break;
                }
            }
        }
    }

    /// As in the server, a shard's queues are gone before its threads have finished their work.
    pub fn stop(self) -> Result<(), StoreError> {
        let mut threads = Vec::new();
        for Shard { mut queues, series, mut journal, mut jobs, .. } in self.shards {
            queues.stop();
            queues.store().take_append(self.now).into_iter().for_each(|append| journal.add(append));
            for job in queues.store().take_jobs() {
                jobs.push(job, self.now);
            }
            threads.push((series, journal, jobs));
        }
        let mut closed = Ok(());
        for (series, journal, mut jobs) in threads {
            while let Some(job) = jobs.pop(&self.disk, Timestamp::NEVER) {
                job.run(&self.disk, series);
            }
            closed = closed.and(journal.close());
        }
        closed.and_then(|()| store::mark_clean_stop(&self.disk))
    }

    fn measure_space(&mut self) {
        if self.space.is_ready(self.now)
            && let Some(space) = self.space.check(self.now)
        {
            for Shard { queues, outbox, .. } in &mut self.shards {
                queues.set_disk_space(space, &self.catalog, outbox, self.now);
            }
        }
    }

    fn handle(&mut self, index: usize, batch: &mut Batch) {
        let shard = &mut self.shards[index];
        shard.queues.carry_out(batch, &self.catalog, &mut shard.outbox, self.now);
        shard.queues.dispatch(&self.catalog, &mut shard.outbox, self.now);
        self.end_turn(index);
    }

    fn end_turn(&mut self, index: usize) {
        let Shard { queues, outbox, journal, jobs, .. } = &mut self.shards[index];
        queues.tick(&self.catalog, outbox, self.now);
        queues.maintain(&self.catalog, outbox, self.now);
        queues.store().take_append(self.now).into_iter().for_each(|append| journal.add(append));
        for job in queues.store().take_jobs() {
            jobs.push(job, self.now);
        }
        self.catalog_commands.extend(outbox.take_catalog_requests().into_iter().map(|request| request.command));
        let Some(mut batch) = outbox.take_own_mail() else { return };
        let mut messages = batch.delivered.take().map(|message| message.into_owned());
        for (channel, event) in batch.events.drain(..) {
            let count = if let Event::Deliver(delivery) = event { delivery.span.count } else { 0 };
            self.events.push_back((channel, event, messages.by_ref().take(count as usize).collect()));
        }
    }
}
