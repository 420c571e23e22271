//! Starts and stops a broker, and does the I/O for all the layers below.

mod acceptors;
mod administrator_reset;
mod boot_clock;
mod catalog_writer;
mod certificates;
mod clock;
mod cluster;
mod config;
mod cpu_sampler;
mod data_dir;
mod disk_activity;
mod disk_threads;
mod disk_watch;
mod fair_queue;
mod fd_budget;
mod host;
mod http;
mod http_admission;
mod logins;
mod ports;
mod proxy_protocol;
mod repair;
mod reserved;
mod seed;
mod shard_loop;
mod tls;
mod transport;

use std::{
    collections::HashMap,
    convert::Infallible,
    net::{SocketAddr, TcpStream},
    sync::Arc,
    thread::JoinHandle,
    time::Duration,
};

use arc_swap::{ArcSwap, Cache};
use rustls::ServerConfig;
use shardmq_shards::{Mesh, Placement, Shards};

use self::{
    acceptors::{Acceptors, Admitted},
    catalog_writer::CatalogWriter,
    certificates::Certificates,
    clock::Clock,
    cluster::{ControllerThread, Network, NetworkSetup, Opened, Security},
    cpu_sampler::CpuSampler,
    disk_threads::{DiskContext, DiskThreads},
    disk_watch::DiskWatch,
    fd_budget::FdBudget,
    http::{Http, HttpHandles},
    reserved::{IdleShards, IdleThread},
    shard_loop::Handles,
};
pub use self::{
    administrator_reset::order_administrator_reset,
    certificates::{TlsFiles, read_certificates},
    cluster::{
        Survivor, check_not_recovering, give_up_replicas, is_rebuild_due, order_rebuild, read_node_catalog, was_member,
    },
    config::{ClusterConfig, Config, DefaultUser, Listen},
    data_dir::DataDir,
    host::{memory_size, resident_size},
    proxy_protocol::Proxies,
    repair::repair_files,
};
use crate::{
    admin::{AuditTrail, Definitions, Node, ShardTask},
    broker::{MigratingConnection, Overdraft, Queues, RecoveredShard, Shard, replay_wal},
    catalog::{Catalog, Change},
    controller::Controller,
    mail::{Batch, Outbox, PeerEvent},
    model::DiskAlarm,
    protocol::amqp091::{Context, LoginBudget, Pools, SocketAddresses},
    store::{
        self, CLUSTER, CatalogFile, Disk, DiskSpace, InheritedJournals, JournalSeries, Limits, QueueMetadata, Report,
        StoreError, Takeover, WalReader,
    },
};

/// A running broker.
pub struct Server {
    /// Each address comes with its protocol.
    addresses: Vec<(&'static str, SocketAddr)>,
    http: Http,
    audit: Arc<AuditTrail>,
    certificates: Option<Arc<Certificates>>,
    acceptors: Acceptors,
    mesh: Mesh<ShardInput>,
    shards: Shards,
    folder: Arc<DataDir>,
    disk_threads: Vec<DiskThreads>,
    catalog_writer: JoinHandle<Option<Arc<Catalog>>>,
    login_checker: JoinHandle<()>,
    disk_watch: JoinHandle<Option<StoreError>>,
    /// This is `None` outside a cluster.
    peers: Option<(Network, Arc<Security>)>,
}

/// A shard's inbox holds these.
enum ShardInput {
    Batch(Box<Batch>),
    Report(Report),
    Peer(PeerEvent),
    /// `None` ends the alarm.
    Alarm(Option<DiskAlarm>),
    DiskSpace(DiskSpace),
    ShardTask(ShardTask),
    Connection(TcpStream, Admitted, Box<SocketAddresses>, Option<Arc<ServerConfig>>),
    /// A new connection waits for a descriptor or for memory.
    RoomWanted,
    /// The transport is `None` if the socket has just failed.
    MigratingConnection(Box<MigratingConnection>, Option<transport::Detached>),
    /// Close every connection, and drop the sender when none is left. Other shards may still need this one.
    CloseConnections(flume::Sender<Infallible>),
    Stop,
}

impl Server {
    /// Returns once the broker takes connections. A node of a cluster lets them wait until it has joined.
    /// `on_failure` is called if it cannot go on, as when stored data turns out to be damaged; [`stop`](Self::stop) then
    /// says why.
    ///
    /// Every step that can fail because of the host or the settings comes before the first change to the data folder.
    pub fn start(config: &Config, on_failure: impl Fn() + Clone + Send + 'static) -> anyhow::Result<Self> {
        let definitions = seed::read_definitions(config)?;
        let certificates = config.tls.clone().map(Certificates::load).transpose()?.map(Arc::new);
        let security = config.cluster.as_ref().map(Security::load).transpose()?.map(Arc::new);
        let mut listeners = ports::bind(config)?;
        let folder = Arc::new(DataDir::open_or_create(&config.data_dir)?);
        check_not_recovering(&folder)?;
        let shard_count = usize::from(config.shards.get());
        let incarnation = rand::random();
        let ports = listeners.ports();
        let shards = IdleShards::start(&config.cpus, config.driver, shard_count)?;
        let catalog_thread = IdleThread::spawn("catalog")?;
        let (catalog, recovered_shards, takeover, backend) = match &config.cluster {
            None => open_alone(&folder, config, definitions)?,
            Some(cluster) => {
                let Opened { catalog, stored, setup, recovered_shards, takeover } =
                    Opened::read(&folder, (config, cluster), definitions, incarnation)?;
                (catalog, recovered_shards, takeover, CatalogBackend::Controller(Box::new((setup, stored))))
            }
        };

        let (mesh, inboxes, operator_mail) = Mesh::with_extra_receiver(shard_count);
        let (catalog_requests, inputs) = flume::unbounded();
        let controller = config.cluster.is_some().then(|| catalog_requests.downgrade());
        let (failures, disk_watch) =
            DiskWatch::new(folder.clone(), config.disk_free_min, mesh.clone(), controller).spawn(on_failure.clone())?;
        let published = Arc::new(ArcSwap::from_pointee(catalog));
        let audit = Arc::new(AuditTrail::new(published.clone()));
        let reset = administrator_reset::event(&folder)?;
        let clock = Clock::start();
        let (network, packets) = flume::unbounded();
        let catalog_leader = Arc::default();
        let has_data = matches!(&backend, CatalogBackend::Controller(it) if it.0.has_data);

        // A node's logs and packets hold about as much again as its queues.
        let limits = Limits::new(config.memory_limit / if config.cluster.is_some() { 2 } else { 1 }, shard_count);
        let pools = Pools::new(config.memory_limit, shard_count).with_room_for(config.connections.body_size_max);
        let (logins, login_checker) = logins::spawn(mesh.clone())?;
        let (mut wired_shards, mut disk_threads) = (Vec::new(), Vec::new());
        let sync_times: Vec<_> = (0..shard_count).map(|_| Arc::default()).collect();
        let parts =
            inboxes.into_iter().zip(recovered_shards).zip(CpuSampler::for_each_shard(shard_count, config.cpus.len()));
        for (((inbox, recovered_shard), cpu_sampler), id) in parts.zip(0..) {
            let (disk, threads) = DiskThreads::spawn(DiskContext {
                folder: folder.clone(),
                series: JournalSeries { incarnation, shard: id },
                sync: config.sync,
                clock,
                mesh: mesh.clone(),
                failures: failures.clone(),
                sync_times: Arc::clone(&sync_times[usize::from(id)]),
            })?;
            disk_threads.push(threads);
            let queues = Queues::new(id, limits, recovered_shard, &published.load(), clock.now());
            let outbox = Outbox::new(id, shard_count);
            let mut context = Context::new(published.load_full(), outbox, config.connections, rand::make_rng());
            context.pools = pools.clone();
            context.tracer.node_name = host::node_name();
            let shard = Shard::new(context, queues);
            let (catalog, catalog_requests) = (Cache::new(published.clone()), catalog_requests.clone());
            let (mesh, logins, network, failures) = (mesh.clone(), logins.clone(), network.clone(), failures.clone());
            let audit = audit.clone();
            let handles = Handles {
                audit,
                inbox,
                mesh,
                catalog,
                catalog_requests,
                logins,
                disk,
                clock,
                network,
                failures,
                cpu_sampler,
            };
            wired_shards.push((shard, handles));
        }
        let peers =
            config.cluster.as_ref().zip(listeners.peers.take()).zip(security).map(|((cluster, listener), security)| {
                let setup = NetworkSetup {
                    listener: listener.0.into(),
                    security: security.clone(),
                    memory_limit: config.memory_limit,
                    addresses: cluster.peers.clone(),
                    timeout: cluster.timeout,
                    has_data,
                    catalog: published.clone(),
                    packets,
                    mesh: mesh.clone(),
                    controller: catalog_requests.clone(),
                    on_rejection: Box::new(on_failure),
                };
                Network::spawn(setup).map(|network| (network, security))
            });
        let peers = peers.transpose()?;
        let fd_budget = Arc::new(FdBudget::new(
            pools.connections,
            listeners.amqp.len(),
            LoginBudget::new(config.memory_limit),
            published.clone(),
            mesh.clone(),
        ));

        let node = Node {
            name: host::node_name(),
            started_at: clock.now(),
            cpus: config.cpus.iter().copied().cycle().take(shard_count).collect(),
            io_driver: shards.driver().to_string(),
            ports,
            data_dir: folder.path().into(),
            memory_limit: config.memory_limit,
            disk_free_min: config.disk_free_min,
            body_size_max: config.connections.body_size_max,
        };
        let addresses = node.ports.iter().map(|port| (port.protocol, port.address)).collect();
        let handles = HttpHandles {
            audit: audit.clone(),
            clock,
            catalog: published.clone(),
            catalog_requests,
            logins,
            mesh: mesh.clone(),
            folder: folder.clone(),
            sync_times,
            fd_budget: fd_budget.clone(),
            certificates: certificates.clone(),
            network: network.clone(),
            catalog_leader: Arc::clone(&catalog_leader),
        };
        let for_http: Vec<_> = listeners.http.into_iter().map(|(listener, tls)| (listener.into(), tls)).collect();
        // The same thread publishes events and answers the other nodes' operators, so it runs even without a listener.
        let http = Http::spawn(for_http, config.proxies.clone(), node, handles, operator_mail)?;
        reserved::check_descriptors(listeners.amqp.len())?;
        let acceptors =
            Acceptors::spawn(listeners.amqp, certificates.as_ref(), config.proxies.clone(), fd_budget, mesh.clone())?;

        let catalog_writer = match backend {
            CatalogBackend::File(seeded) => {
                let file = take_over_alone(&folder, takeover, &published.load(), &seeded, shard_count)?;
                if reset.is_some() {
                    administrator_reset::remove(&folder)?;
                }
                audit.record(seed::event(config).into_iter().chain(reset));
                let writer = CatalogWriter {
                    audit: audit.clone(),
                    file,
                    folder: folder.clone(),
                    published,
                    mesh: mesh.clone(),
                    failures,
                };
                catalog_thread.run(move || writer.run(&inputs))
            }
            CatalogBackend::Controller(parts) => {
                take_over_as_node(&folder, takeover, shard_count)?;
                let controller = ControllerThread {
                    audit: audit.clone(),
                    has_reset_file: reset.is_some(),
                    events_of_join: seed::event(config).into_iter().chain(reset).collect(),
                    controller: Controller::new(parts.0, parts.1, published.load_full(), clock.now()),
                    folder: folder.clone(),
                    incarnation,
                    clock,
                    published,
                    leader: catalog_leader,
                    mesh: mesh.clone(),
                    network,
                    failures,
                };
                catalog_thread.run(move || controller.run(&inputs))
            }
        };
        let shards = shards.run(wired_shards);
        Ok(Self {
            addresses,
            http,
            audit,
            certificates,
            acceptors,
            mesh,
            shards,
            folder,
            disk_threads,
            catalog_writer,
            login_checker,
            disk_watch,
            peers,
        })
    }

    /// `protocol` is `amqp`, `amqp/ssl`, `http` or `https`.
    pub fn addresses(&self, protocol: &str) -> impl Iterator<Item = SocketAddr> {
        self.addresses.iter().filter(move |(own, _)| *own == protocol).map(|(_, address)| *address)
    }

    /// Returns `None` without TLS. After an error, the old certificates stay in use.
    pub fn reload_certificates(&self) -> Option<anyhow::Result<()>> {
        let of_node = self.peers.as_ref().and_then(|(_, security)| security.certificates());
        self.certificates.as_deref().into_iter().chain(of_node).map(Certificates::reload).reduce(Result::and)
    }

    /// Closes every connection with 320, gives clients `grace` to answer, and returns when nothing of the broker runs.
    pub fn stop(self, grace: Duration) -> anyhow::Result<()> {
        drop((self.acceptors, self.http));
        let (closing, closed) = flume::bounded(0);
        for shard in 0..self.mesh.shard_count() {
            self.mesh.send(shard, ShardInput::CloseConnections(closing.clone()));
        }
        drop(closing);
        let _ = closed.recv_timeout(grace);
        for shard in 0..self.mesh.shard_count() {
            self.mesh.send(shard, ShardInput::Stop);
        }
        self.shards.join();
        let expulsion = self.peers.and_then(|(network, _)| network.stop());

        self.login_checker.join().expect("the thread for logins does not panic");
        let catalog = self.catalog_writer.join().ok().flatten().expect("the catalog's writer does not panic");
        self.audit.report_omissions();
        let closed: Vec<_> = self.disk_threads.into_iter().map(DiskThreads::join).collect();
        let damage = self.disk_watch.join().expect("the watch does not panic");
        if damage.as_ref().is_some_and(StoreError::is_damage) && catalog.cluster.is_some() {
            order_rebuild(&self.folder).map_err(|error| self.folder.explain(error))?;
            tracing::error!("this node's data is damaged; the next start has the other nodes rebuild its replicas");
        }
        let stored =
            closed.into_iter().collect::<Result<(), _>>().and_then(|()| record_clean_stop(&*self.folder, &catalog));
        damage.map_or(stored, Err).map_err(|error| self.folder.explain(error))?;
        expulsion.map_or(Ok(()), |rejection| Err(rejection.into()))
    }
}

/// The backend keeps the catalog on the disk.
enum CatalogBackend {
    /// The start has made these changes, which the file does not have yet.
    File(Vec<Change>),
    Controller(Box<(crate::controller::Setup, crate::controller::Stored)>),
}

fn open_alone(
    folder: &DataDir,
    config: &Config,
    definitions: Vec<Definitions>,
) -> anyhow::Result<(Catalog, Vec<RecoveredShard>, Takeover, CatalogBackend)> {
    if let Some(catalog) = read_node_catalog(folder).map_err(|error| folder.explain(error))? {
        anyhow::bail!(
            "{} is the data folder of node {} of a cluster\nhelp: start it with --node-id, --peers and --cluster-secret-file. If the cluster has lost its majority for good, see `shardmq cluster recover`",
            folder.path().display(),
            catalog.own_node()
        );
    }
    let mut catalog = Catalog::new(Placement::new(config.shards.get()));
    folder.read_catalog(&mut catalog).map_err(|error| folder.explain(error))?;
    let (recovered_shards, takeover) =
        recover(folder, &catalog, config.shards.get().into()).map_err(|error| folder.explain(error))?;
    let mut changes = seed::seed(&mut catalog, definitions, config)?.changes;
    if let Some(reset) = administrator_reset::command(folder.path(), &catalog)? {
        catalog.apply(&reset, &mut changes)?;
    }
    Ok((catalog, recovered_shards, takeover, CatalogBackend::File(changes)))
}

fn take_over_alone(
    folder: &DataDir,
    mut takeover: Takeover,
    catalog: &Catalog,
    seeded: &[Change],
    shard_count: usize,
) -> anyhow::Result<CatalogFile> {
    folder.prepare()?;
    let mut file = CatalogFile::open(folder.path()).map_err(|error| folder.explain(error))?;
    takeover.write_metadata(folder);
    if !seeded.is_empty() {
        file.commit(catalog, seeded).map_err(|error| folder.explain(error))?;
    }
    folder.open_reserve(shard_count);
    takeover.run(folder).map_err(|error| folder.explain(error))?;
    Ok(file)
}

fn take_over_as_node(folder: &DataDir, takeover: Takeover, shard_count: usize) -> anyhow::Result<()> {
    folder.prepare()?;
    let created = folder.create_folder(CLUSTER).and_then(|()| folder.sync_folder(""));
    created.map_err(|error| folder.explain(StoreError::Io { path: CLUSTER.into(), error }))?;
    folder.open_reserve(shard_count);
    takeover.run(folder).map_err(|error| folder.explain(error))
}

/// Hands each stored queue to the shard that owns it in this run. Only the takeover changes the folder.
pub fn recover(
    disk: &dyn Disk,
    catalog: &Catalog,
    shard_count: usize,
) -> Result<(Vec<RecoveredShard>, Takeover), StoreError> {
    let addresses: HashMap<_, _> = catalog.stored_queues().map(|address| (address.id(), address)).collect();
    let mut recovered = store::recover(disk, catalog.next_queue_id(), |id| addresses.contains_key(&id))?;
    let mut queues: Vec<_> = (0..shard_count).map(|_| Vec::new()).collect();
    let mut upgraded = Vec::new();
    let mut wal_reader = WalReader::new(disk, &recovered.journals);
    for (id, mut queue) in recovered.queues {
        let address = addresses[&id];
        // A local queue has a Raft log too, if a repair has saved it from a node that has lost its catalog.
        let replay = replay_wal(&mut queue, id, |place| wal_reader.read(place))?;
        if queue.metadata.is_none() && queue.has_messages_on_record() {
            // Messages from before there was metadata keep the time to live that is in force now.
            let ttl = catalog.queue(address).and_then(|entry| entry.rules.settings.message_ttl);
            upgraded.push((id, queue.metadata.insert(QueueMetadata::at_upgrade(ttl)).clone()));
        }
        queues[usize::from(address.shard())].push((address, queue, replay));
    }
    let paths = recovered.journals.iter().cloned().chain(recovered.takeover.add_metadata(upgraded));
    let journals = Arc::new(InheritedJournals::new(paths.collect(), recovered.takeover.journals_size(), shard_count));
    let overdraft = Overdraft::default();
    let shards = queues.into_iter().map(|queues| RecoveredShard {
        queues,
        journals: journals.clone(),
        overdraft: overdraft.share(),
    });
    Ok((shards.collect(), recovered.takeover))
}

/// Call it once every journal is closed. The stop is not clean if the stored catalog is out of date, since a deleted
/// queue would come back with no record of its deliveries.
pub fn record_clean_stop(disk: &dyn Disk, catalog: &Catalog) -> Result<(), StoreError> {
    if catalog.has_in_doubt() { Ok(()) } else { store::mark_clean_stop(disk) }
}

fn send_batches(outbox: &mut Outbox, mesh: &Mesh<ShardInput>) {
    for (shard, batch) in outbox.take_batches() {
        mesh.send(shard.into(), ShardInput::Batch(batch));
    }
}
