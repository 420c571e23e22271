//! The life of one data folder: a few runs that end in any way, and a last one that is drained.

use rand::{RngExt, SeedableRng, seq::IteratorRandom};
use shardmq::internals::{
    model::{SecretKeys, Timestamp},
    store::{Limits, SyncMode},
};

use crate::{
    Random,
    clients::Clients,
    coverage::Coverage,
    disk::{Health, SimulatedDisk},
    machine::{Choose, Machine},
    model::{Model, Survives},
    plant::Plant,
    process::{CatalogFile, Process, Settings},
    run::{PATIENT_GRACE, Run},
    topology::{DEAD, KINDS, Slot},
    workload::Workload,
};

const SLOTS_MAX: usize = 5;
const SHARDS_MAX: u16 = 4;

pub struct History {
    machine: Machine,
    model: Model,
    catalog: CatalogFile,
}

impl History {
    /// Everything else follows from the seed.
    pub fn play(seed: u64, plant: Option<Plant>) -> Coverage {
        let random = &mut Random::seed_from_u64(seed);
        let slots = any_slots(random);
        let (mut history, workload, limits) =
            (Self::with_slots(random.random(), slots), Workload::new(random), any_limits(random));
        history.machine.plant = plant;
        for _ in 0..random.random_range(0..4) {
            let catalog = history.run_until_it_ends(any_settings(limits, &workload, random), &workload);
            history.restart(catalog, random.one_in(2));
        }
        let mut run = history.start(any_settings(limits, &workload, random)).expect("the disk is healthy");
        workload.play(&mut run);
        run.finish();
        history.into_coverage()
    }

    pub fn into_coverage(mut self) -> Coverage {
        self.machine.coverage.add(self.model.coverage);
        self.machine.coverage.count("seed");
        self.machine.coverage
    }

    pub fn disk(&self) -> SimulatedDisk {
        self.machine.disk.clone()
    }

    pub fn with_slots(seed: u64, slots: Vec<Slot>) -> Self {
        SecretKeys::fix();
        let mut random = Random::seed_from_u64(seed);
        let disk = SimulatedDisk::new(random.random(), None);
        let machine = Machine::new(Timestamp(1_000_000), random, disk);
        Self { machine, model: Model::new(slots), catalog: CatalogFile::new() }
    }

    pub fn coverage(&self) -> &Coverage {
        &self.model.coverage
    }

    /// None if the disk failed during recovery.
    pub fn start(&mut self, settings: Settings) -> Option<Run<'_>> {
        trace!("a run starts with {settings:?}");
        match Process::start(&self.catalog, settings, &mut self.machine) {
            Ok(process) => {
                self.model.clock.follow(&self.machine);
                self.model.begin_run(process.catalog(), settings.sync);
                self.model.stored_queues = self.catalog.queues();
                Some(Run { machine: &mut self.machine, model: &mut self.model, process, clients: Clients::default() })
            }
            Err(error) => {
                require!(!error.is_damage(), Storage, "{error}");
                self.machine.coverage.count("failed start");
                None
            }
        }
    }

    /// Between two runs. `catalog` is what the last one has left.
    pub fn restart(&mut self, catalog: CatalogFile, loses_power: bool) {
        trace!("the run has ended; power cut: {loses_power}");
        let has_dropped_writes = self.machine.disk.resume();
        if loses_power {
            self.machine.coverage.count("power cut");
            self.machine.disk.cut_power();
        }
        self.model.allow_marks(self.machine.has_refused_a_journal);
        self.model.suffer(if loses_power || has_dropped_writes { Survives::PowerCut } else { Survives::Kill });
        self.model.clock.follow(&self.machine);
        // Only between runs can the broker's clock go back.
        self.machine.now.0 = self.machine.now.0.strict_add_signed(self.machine.random.one_of(&[-3000, 0, 100, 5000]));
        self.catalog = catalog;
    }

    fn run_until_it_ends(&mut self, settings: Settings, workload: &Workload) -> CatalogFile {
        match self.machine.random.random_range(0..16) {
            0 => self.machine.disk.halt_after(self.machine.random.random_range(1..40)),
            1 => self.machine.disk.set_health(Health::Flaky),
            _ => {}
        }
        let Some(mut run) = self.start(settings) else { return self.catalog.clone() };
        workload.play(&mut run);
        if run.machine.random.one_in(4) && !run.machine.disk.has_halted() {
            run.machine.disk.halt_after(u64::MAX);
            run.come_to_rest();
            workload.play(&mut run);
        }
        if run.machine.random.one_in(2) && !run.machine.disk.has_halted() {
            // The process dies in the middle of some work on the disk, which may be that of its stop.
            run.machine.disk.halt_after(run.machine.random.random_range(1..30));
            workload.play(&mut run);
        }
        match run.machine.random.one_of(&[None, None, Some(20), Some(PATIENT_GRACE), Some(PATIENT_GRACE)]) {
            Some(grace) => run.stop(grace),
            None => run.kill(),
        }
    }
}

pub fn any_slots(random: &mut Random) -> Vec<Slot> {
    let count = random.random_range(1..=SLOTS_MAX);
    (0..KINDS.len()).map(Slot).filter(|slot| *slot != DEAD).sample(random, count)
}

/// Far below the real ones, so that a few messages cause paging and checkpoints.
pub fn any_limits(random: &mut Random) -> Limits {
    let memory_soft = 1 << random.random_range(10..17);
    Limits {
        memory_soft,
        memory_hard: 2 * memory_soft,
        page: 1 << random.random_range(9..13),
        segment_min: 1 << random.random_range(6..10),
        journal: 1 << random.random_range(14..18),
    }
}

pub fn any_settings(limits: Limits, workload: &Workload, random: &mut Random) -> Settings {
    Settings {
        shard_count: random.random_range(1..=SHARDS_MAX),
        sync: if random.one_in(4) { SyncMode::Interval } else { SyncMode::Always },
        limits,
        // The low one narrows the credit of publishers. No client asks for so much that it would be refused.
        memory_limit: if workload.has_huge_messages() || random.one_in(2) { 1 << 40 } else { 2 << 20 },
        move_after: random.one_of(&[None, Some(1), Some(8)]),
    }
}
