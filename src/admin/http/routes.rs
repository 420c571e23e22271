//! Every route, with the role that it requires. Handlers check the permissions in a vhost.

use std::{pin::Pin, sync::Arc};

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{MethodFilter, on},
};

use super::{
    auth::Role::{self, *},
    delayed::Holder,
    *,
};
use crate::{
    admin::audit::ACTOR,
    catalog::{Limit, PolicyKind},
};

const GET: MethodFilter = MethodFilter::GET;
const PUT: MethodFilter = MethodFilter::PUT;
const POST: MethodFilter = MethodFilter::POST;
const DELETE: MethodFilter = MethodFilter::DELETE;

/// Handlers are boxed, so that axum's generic code is compiled once and not for each route.
type Handler = Arc<dyn Fn(Call) -> Pin<Box<dyn Future<Output = ApiResult> + Send>> + Send + Sync>;

struct Routes {
    router: Router<Arc<Shared>>,
    body_size_max: usize,
}

pub(super) fn all(message_size_max: usize) -> Router<Arc<Shared>> {
    let mut routes = Routes { router: Router::new(), body_size_max: 1 << 20 };
    add_node(&mut routes);
    add_health_checks(&mut routes);
    add_history(&mut routes);
    add_cluster(&mut routes);
    add_clients(&mut routes);
    add_topology(&mut routes);
    add_access(&mut routes);
    add_settings(&mut routes);
    // This leaves room for the largest message in base64.
    routes.body_size_max = (2 * message_size_max).max(32 << 20);
    routes.add(POST, "/api/exchanges/{vhost}/{name}/publish", Management, publish::publish);
    routes.body_size_max = 128 << 20;
    for path in ["/api/definitions", "/api/definitions/{vhost}", "/api/all-configuration"] {
        routes.add(GET, path, Administrator, definitions::export);
        routes.add(POST, path, Administrator, definitions::import);
    }
    let wrong_method = async || {
        ApiError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "this route takes only the methods in the Allow header",
        )
    };
    routes.router.method_not_allowed_fallback(wrong_method)
}

fn add_node(routes: &mut Routes) {
    routes.add(POST, "/api/login", Management, auth::log_in);
    routes.add(DELETE, "/api/login", Management, auth::log_out);
    routes.add(GET, "/api/whoami", Management, auth::whoami);
    routes.add(GET, "/api/auth", Anybody, auth::settings);
    routes.add(GET, "/api/auth/attempts/{name}", Monitoring, login_counts::list);
    routes.add(DELETE, "/api/auth/attempts/{name}", Administrator, login_counts::reset);
    routes.add(GET, "/api/auth/hash_password/{password}", Administrator, users::hash_password);
    routes.add(GET, "/api/overview", Management, overview::show);
    routes.add(GET, "/api/cluster-name", Management, overview::cluster_name);
    routes.add(PUT, "/api/cluster-name", Administrator, overview::set_cluster_name);
    routes.add(GET, "/api/extensions", Management, overview::none);
    routes.add(GET, "/api/version", Anybody, overview::version);
    routes.add(GET, "/api/feature-flags", Management, features::list_flags);
    routes.add(PUT, "/api/feature-flags/{name}/enable", Administrator, features::enable_flag);
    routes.add(GET, "/api/deprecated-features", Management, features::list_deprecated);
    routes.add(GET, "/api/deprecated-features/used", Management, features::list_deprecated_in_use);
    routes.add(GET, "/api/nodes", Monitoring, nodes::list);
    routes.add(GET, "/api/nodes/{name}", Monitoring, nodes::show);
    for (path, unit) in [("memory", memory::Unit::Bytes), ("memory/relative", memory::Unit::Percent)] {
        routes.add(GET, &format!("/api/nodes/{{name}}/{path}"), Monitoring, move |call| memory::show(call, unit));
    }
    routes.add(GET, "/api/shards", Monitoring, nodes::shards);
    routes.add(GET, "/api/events", Monitoring, events::list);
    routes.add(GET, "/api/backup", Administrator, backup::stream);
    routes.add(GET, "/metrics", Scraper, metrics::aggregated);
    routes.add(GET, "/metrics/per-object", Scraper, metrics::per_object);
    routes.add(GET, "/metrics/detailed", Scraper, metrics::detailed);
}

fn add_health_checks(routes: &mut Routes) {
    routes.add(GET, "/api/aliveness-test/{vhost}", Management, health::aliveness);
    routes.add(GET, "/api/healthchecks/node", Management, health::shards_answer);
    routes.add(GET, "/api/healthchecks/node/{name}", Management, health::named_node);
    routes.add(GET, "/api/health/checks/alarms", Management, health::alarms);
    routes.add(GET, "/api/health/checks/local-alarms", Management, health::local_alarms);
    routes.add(GET, "/api/health/checks/virtual-hosts", Management, health::shards_answer);
    routes.add(GET, "/api/health/checks/node-is-quorum-critical", Management, health::quorum);
    routes.add(GET, "/api/health/checks/reached-target-cluster-size", Anybody, health::cluster_size);
    routes.add(GET, "/api/health/checks/metadata-store/initialized", Management, health::catalog_loaded);
    routes.add(GET, "/api/health/checks/metadata-store/initialized/with-data", Management, health::catalog_has_data);
    for scope in ["all-vhosts", "vhost/{vhost}"] {
        let start = format!("/api/health/checks/quorum-queues-without-elected-leaders/{scope}");
        routes.add(GET, &start, Management, health::leaders);
        routes.add(GET, &format!("{start}/pattern/{{pattern}}"), Management, health::leaders);
    }
    routes.add(GET, "/api/health/checks/port-listener/{port}", Management, health::port);
    routes.add(GET, "/api/health/checks/protocol-listener/{protocols}", Management, health::protocols);
    routes.add(GET, "/api/health/checks/certificate-expiration/{within}/{unit}", Management, health::certificate);
    routes.add(GET, "/api/health/checks/is-in-service", Anybody, health::in_service);
    routes.add(GET, "/api/health/checks/below-node-connection-limit", Anybody, health::has_room);
    routes.add(GET, "/api/health/checks/ready-to-serve-clients", Anybody, health::ready);
}

fn add_history(routes: &mut Routes) {
    routes.add(GET, "/api/overview/history", Management, history::of_overview);
    routes.add(GET, "/api/queues/{vhost}/{name}/history", Management, history::of_queue);
    routes.add(GET, "/api/shards/history", Monitoring, history::of_shards);
}

fn add_cluster(routes: &mut Routes) {
    routes.add(GET, "/api/availability", Management, availability::show);
    routes.add(GET, "/api/cluster", Monitoring, cluster::show);
    routes.add(PUT, "/api/cluster/nodes/{id}", Administrator, cluster::add);
    routes.add(DELETE, "/api/cluster/nodes/{id}", Administrator, cluster::remove);
    routes.add(PUT, "/api/cluster/nodes/{id}/drain", Administrator, cluster::drain);
    routes.add(DELETE, "/api/cluster/nodes/{id}/drain", Administrator, cluster::resume);
    routes.add(GET, "/api/cluster/nodes/{id}/removal", Administrator, cluster::preview_removal);

    routes.add(POST, "/api/rebalance/queues", Administrator, rebalance::start);
    routes.add(DELETE, "/api/rebalance/queues", Administrator, rebalance::stop);
    routes.add(GET, "/api/queues/quorum/{vhost}/{name}/status", Management, replicas::status);
    routes.add(POST, "/api/queues/quorum/{vhost}/{name}/replicas/add", Administrator, replicas::add);
    routes.add(DELETE, "/api/queues/quorum/{vhost}/{name}/replicas/delete", Administrator, replicas::delete);
    routes.add(POST, "/api/queues/quorum/replicas/on/{node}/grow", Administrator, replicas::grow);
    routes.add(DELETE, "/api/queues/quorum/replicas/on/{node}/shrink", Administrator, replicas::shrink);
}

fn add_clients(routes: &mut Routes) {
    routes.add(GET, "/api/connections", Management, connections::list);
    routes.add(GET, "/api/vhosts/{vhost}/connections", Management, connections::list);
    routes.add(GET, "/api/connections/username/{user}", Management, connections::list);
    routes.add(DELETE, "/api/connections/username/{user}", Management, connections::close);
    routes.add(GET, "/api/connections/{connection}", Management, connections::show);
    routes.add(DELETE, "/api/connections/{connection}", Management, connections::close);
    routes.add(GET, "/api/connections/{connection}/channels", Management, connections::channels);
    routes.add(GET, "/api/channels", Management, connections::channels);
    routes.add(GET, "/api/vhosts/{vhost}/channels", Management, connections::channels);
    routes.add(GET, "/api/channels/{channel}", Management, connections::show_channel);
    routes.add(GET, "/api/consumers", Management, connections::consumers);
    routes.add(GET, "/api/consumers/{vhost}", Management, connections::consumers);
}

fn add_topology(routes: &mut Routes) {
    routes.add(GET, "/api/exchanges", Management, exchanges::list);
    routes.add(GET, "/api/exchanges/{vhost}", Management, exchanges::list);
    routes.add(GET, "/api/exchanges/{vhost}/{name}", Management, exchanges::show);
    routes.add(PUT, "/api/exchanges/{vhost}/{name}", Management, exchanges::declare);
    routes.add(DELETE, "/api/exchanges/{vhost}/{name}", Management, exchanges::delete);
    routes.add(POST, "/api/exchanges/{vhost}/{name}/explain", Management, explain::explain);
    routes.add(GET, "/api/exchanges/{vhost}/{name}/removal", Management, preview::exchange_removal);
    routes.add(GET, "/api/exchanges/{vhost}/{name}/unroutable", Management, trace::unroutable);
    add_delayed(routes, "/api/exchanges/{vhost}/{name}/delayed", Holder::Exchange);
    routes.add(GET, "/api/exchanges/{vhost}/{name}/bindings/source", Management, bindings::from_exchange);
    routes.add(GET, "/api/exchanges/{vhost}/{name}/bindings/destination", Management, bindings::to_exchange);

    routes.add(GET, "/api/queues", Management, queues::list);
    routes.add(GET, "/api/queues/detailed", Management, queues::list);
    routes.add(GET, "/api/queues/{vhost}", Management, queues::list);
    routes.add(GET, "/api/queues/{vhost}/{name}", Management, queues::show);
    routes.add(PUT, "/api/queues/{vhost}/{name}", Management, queues::declare);
    routes.add(DELETE, "/api/queues/{vhost}/{name}", Management, queues::delete);
    routes.add(DELETE, "/api/queues/{vhost}/{name}/contents", Management, queues::purge);
    routes.add(DELETE, "/api/queues/{vhost}/{name}/parked", Management, queues::purge_parked);
    routes.add(PUT, "/api/queues/{vhost}/{name}/pause", Management, queues::pause);
    routes.add(PUT, "/api/queues/{vhost}/{name}/resume", Management, queues::resume);
    routes.add(POST, "/api/queues/{vhost}/{name}/convert", Management, conversion::convert);
    routes.add(GET, "/api/queues/{vhost}/{name}/bindings", Management, bindings::to_queue);
    routes.add(GET, "/api/queues/{vhost}/{name}/publishers", Management, trace::publishers);
    routes.add(POST, "/api/queues/{vhost}/{name}/get", Management, messages::get);
    routes.add(GET, "/api/queues/{vhost}/{name}/messages", Management, browse::list);
    routes.add(POST, "/api/queues/{vhost}/{name}/messages/delete", Management, chosen::delete);
    routes.add(POST, "/api/queues/{vhost}/{name}/messages/move", Management, chosen::move_to_queue);
    routes.add(POST, "/api/queues/{vhost}/{name}/messages/redrive", Management, chosen::redrive);
    routes.add(DELETE, "/api/queues/{vhost}/{name}/messages/{id}", Management, chosen::delete_one);
    routes.add(GET, "/api/queues/{vhost}/{name}/messages/{id}/body", Management, chosen::download);
    routes.add(GET, "/api/queues/{vhost}/{name}/dead-letters", Management, dead_letters::summarize);
    routes.add(POST, "/api/queues/{vhost}/{name}/move", Management, moves::move_to_queue);
    routes.add(POST, "/api/queues/{vhost}/{name}/redrive", Management, moves::redrive);
    add_delayed(routes, "/api/queues/{vhost}/{name}/delayed", Holder::Queue);

    routes.add(GET, "/api/bindings", Management, bindings::list);
    routes.add(GET, "/api/bindings/{vhost}", Management, bindings::list);
    for ends in ["/api/bindings/{vhost}/e/{source}/q/{queue}", "/api/bindings/{vhost}/e/{source}/e/{exchange}"] {
        routes.add(GET, ends, Management, bindings::between);
        routes.add(POST, ends, Management, bindings::add);
        routes.add(GET, &format!("{ends}/{{key}}"), Management, bindings::show);
        routes.add(DELETE, &format!("{ends}/{{key}}"), Management, bindings::remove);
    }
}

fn add_delayed(routes: &mut Routes, start: &str, holder: Holder) {
    routes.add(GET, start, Management, move |call| delayed::browse(call, holder));
    routes.add(POST, &format!("{start}/{{handle}}/deliver"), Management, move |call| delayed::deliver(call, holder));
    routes.add(DELETE, &format!("{start}/{{handle}}"), Management, move |call| delayed::cancel(call, holder));
}

fn add_access(routes: &mut Routes) {
    routes.add(GET, "/api/vhosts", Management, vhosts::list);
    routes.add(GET, "/api/vhosts/{vhost}", Administrator, vhosts::show);
    routes.add(PUT, "/api/vhosts/{vhost}", Administrator, vhosts::put);
    routes.add(DELETE, "/api/vhosts/{vhost}", Administrator, vhosts::delete);
    routes.add(POST, "/api/vhosts/{vhost}/deletion/protection", Administrator, vhosts::protect);
    routes.add(DELETE, "/api/vhosts/{vhost}/deletion/protection", Administrator, vhosts::unprotect);
    routes.add(POST, "/api/vhosts/{vhost}/start/{name}", Administrator, vhosts::start);
    routes.add(GET, "/api/vhosts/{vhost}/tracing", Management, trace::show);
    routes.add(PUT, "/api/vhosts/{vhost}/tracing", Administrator, trace::turn_on);
    routes.add(DELETE, "/api/vhosts/{vhost}/tracing", Administrator, trace::turn_off);

    routes.add(GET, "/api/users", Administrator, users::list);
    routes.add(GET, "/api/users/without-permissions", Administrator, users::without_permissions);
    routes.add(POST, "/api/users/bulk-delete", Administrator, users::delete_many);
    routes.add(GET, "/api/users/{user}", Administrator, users::show);
    routes.add(PUT, "/api/users/{user}", Administrator, users::put);
    routes.add(DELETE, "/api/users/{user}", Administrator, users::delete);

    for start in ["/api", "/api/vhosts/{vhost}", "/api/users/{user}"] {
        routes.add(GET, &format!("{start}/permissions"), Administrator, permissions::list);
        routes.add(GET, &format!("{start}/topic-permissions"), Administrator, permissions::list_topics);
    }
    routes.add(GET, "/api/permissions/{vhost}/{user}", Administrator, permissions::show);
    routes.add(PUT, "/api/permissions/{vhost}/{user}", Administrator, permissions::put);
    routes.add(DELETE, "/api/permissions/{vhost}/{user}", Administrator, permissions::delete);
    routes.add(PUT, "/api/topic-permissions/{vhost}/{user}", Administrator, permissions::put_topic);
    for path in ["/api/topic-permissions/{vhost}/{user}", "/api/topic-permissions/{vhost}/{user}/{exchange}"] {
        routes.add(GET, path, Administrator, permissions::show_topics);
        routes.add(DELETE, path, Administrator, permissions::delete_topics);
    }
}

fn add_settings(routes: &mut Routes) {
    for (start, kind, role) in [
        ("/api/policies", PolicyKind::User, Policymaker),
        ("/api/operator-policies", PolicyKind::Operator, Administrator),
    ] {
        routes.add(GET, start, Management, move |call| policies::list(call, kind));
        routes.add(GET, &format!("{start}/{{vhost}}"), Management, move |call| policies::list(call, kind));
        let one = &format!("{start}/{{vhost}}/{{name}}");
        routes.add(GET, one, role, move |call| policies::show(call, kind));
        routes.add(PUT, one, role, move |call| policies::put(call, kind));
        routes.add(DELETE, one, role, move |call| policies::delete(call, kind));
        routes.add(POST, &format!("{one}/preview"), role, move |call| preview::policy(call, kind));
        routes.add(GET, &format!("{one}/removal"), role, move |call| preview::policy_removal(call, kind));
    }
    routes.add(GET, "/api/limits", Management, limits::list);
    for (holder, limits) in [("vhost", Limit::OF_VHOSTS), ("user", Limit::OF_USERS)] {
        let list = move |call| parameters::list_limits(call, limits);
        routes.add(GET, &format!("/api/{holder}-limits"), Management, list);
        routes.add(GET, &format!("/api/{holder}-limits/{{{holder}}}"), Management, list);
        let one = &format!("/api/{holder}-limits/{{{holder}}}/{{name}}");
        routes.add(PUT, one, Administrator, move |call| parameters::put_limit(call, limits));
        routes.add(DELETE, one, Administrator, move |call| parameters::delete_limit(call, limits));
    }
    routes.add(GET, "/api/parameters", Policymaker, parameters::list);
    routes.add(GET, "/api/parameters/{component}", Policymaker, parameters::list);
    routes.add(GET, "/api/parameters/{component}/{vhost}", Policymaker, parameters::list);
    routes.add(GET, "/api/parameters/{component}/{vhost}/{name}", Policymaker, parameters::show);
    routes.add(PUT, "/api/parameters/{component}/{vhost}/{name}", Policymaker, parameters::put);
    routes.add(DELETE, "/api/parameters/{component}/{vhost}/{name}", Policymaker, parameters::delete);
    routes.add(GET, "/api/global-parameters", Policymaker, parameters::list_global);
    routes.add(GET, "/api/global-parameters/{name}", Policymaker, parameters::show_global);
    routes.add(PUT, "/api/global-parameters/{name}", Policymaker, parameters::put_global);
    routes.add(DELETE, "/api/global-parameters/{name}", Policymaker, parameters::delete_global);
}

impl Routes {
    fn add<Work>(
        &mut self,
        method: MethodFilter,
        path: &str,
        role: Role,
        handler: impl Fn(Call) -> Work + Send + Sync + 'static,
    ) where
        Work: Future<Output = ApiResult> + Send + 'static,
    {
        self.add_boxed(method, path, role, Arc::new(move |call| Box::pin(handler(call))));
    }

    fn add_boxed(&mut self, method: MethodFilter, path: &str, role: Role, handler: Handler) {
        let (body_size_max, route) = (self.body_size_max, Arc::<str>::from(path));
        let serve = move |State(shared): State<Arc<Shared>>, request: Request| async move {
            // The console has its own login page, so the browser must not show a login dialog.
            let wants_challenge = !request.headers().contains_key("x-requested-with");
            let mut audit = audit::RequestAudit::begin(&request, &route, role, shared.operator.handles.audit());
            let answer = async {
                let call = Call::admit(request, role, body_size_max, shared, audit.as_mut()).await?;
                ACTOR.scope(call.actor(), handler(call)).await
            };
            let response = answer.await.unwrap_or_else(|refusal| refuse(refusal, wants_challenge));
            if let Some(audit) = audit {
                audit.finish(response.status());
            }
            response
        };
        self.router = std::mem::take(&mut self.router).route(path, on(method, serve));
    }
}

fn refuse(refusal: ApiError, wants_challenge: bool) -> Response {
    let challenge = (wants_challenge && refusal.status == StatusCode::UNAUTHORIZED).then_some([(
        header::WWW_AUTHENTICATE,
        HeaderValue::from_static("Basic realm=\"shardmq\", charset=\"UTF-8\""),
    )]);
    (challenge, refusal).into_response()
}
