//! `dredge coordinator` and `dredge worker`, and the certificates that any command may need.

use clap::Args;
use clap::builder::BoolishValueParser;
use dredge_common::network::Tls;
use dredge_common::{Result, fail};
use dredge_coordinator::cluster::{self, Coordinator, CoordinatorOptions, EtcdOptions};
use dredge_coordinator::http;
use dredge_worker::Resources;
use dredge_worker::service::WorkerOptions;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Args)]
pub struct TlsArgs {
    /// This process's certificate for mutual TLS with a cluster, in PEM format
    #[arg(long, global = true, env = "DREDGE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, global = true, env = "DREDGE_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The authority that signs the certificates of the cluster and its clients
    #[arg(long, global = true, env = "DREDGE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The name in the certificates of coordinators and workers [default: the host of each]
    #[arg(long, global = true, env = "DREDGE_TLS_NAME", value_name = "NAME")]
    tls_name: Option<String>,
}

#[derive(Clone, Args)]
pub struct CoordinatorArgs {
    /// For clients and workers
    #[arg(long, env = "DREDGE_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7878")]
    listen: String,
    /// Where the other coordinators send clients and workers when this one leads [default: --listen]
    #[arg(long, env = "DREDGE_ADVERTISE", value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// Serve probes, metrics, the JSON job API and the dashboard here
    #[arg(long, env = "DREDGE_HTTP", value_name = "ADDR")]
    http: Option<String>,
    /// The bearer token that --http asks for; needed for any address but loopback
    #[arg(long, env = "DREDGE_HTTP_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    http_token: Option<String>,
    /// Allow addresses other than loopback without TLS, and so without authentication
    #[arg(long, env = "DREDGE_INSECURE", value_parser = BoolishValueParser::new())]
    insecure: bool,
    /// Confine jobs to this folder or prefix; repeatable
    #[arg(long, env = "DREDGE_ALLOW_PATH", value_name = "URL", value_delimiter = ',')]
    allow_path: Vec<String>,
    /// Run a task again if it takes longer than this
    #[arg(long, env = "DREDGE_TASK_TIMEOUT", value_name = "SECONDS", default_value_t = 3600, value_parser = clap::value_parser!(u32).range(1..))]
    task_timeout: u32,
    /// Elect a leader among several coordinators, and keep the queue, in this etcd; split by commas
    #[arg(long, env = "DREDGE_ETCD", value_name = "URLS")]
    etcd: Option<String>,
    /// Of this cluster's keys in etcd
    #[arg(long, env = "DREDGE_ETCD_PREFIX", value_name = "KEY", default_value = "/dredge")]
    etcd_prefix: String,
    /// How long a silent leader keeps its place
    #[arg(long, env = "DREDGE_LEASE", value_name = "SECONDS", default_value_t = 8, value_parser = clap::value_parser!(u16).range(2..=3600))]
    lease: u16,
    /// The authority that signs etcd's certificates [default: --tls-ca]
    #[arg(long, env = "DREDGE_ETCD_CA", value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// The certificate to show etcd [default: --tls-cert]
    #[arg(long, env = "DREDGE_ETCD_CERT", value_name = "FILE", requires = "etcd_key")]
    etcd_cert: Option<PathBuf>,
    /// The key of --etcd-cert
    #[arg(long, env = "DREDGE_ETCD_KEY", value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
}

#[derive(Clone, Args)]
pub struct WorkerArgs {
    /// Tasks at once [default: one more than the threads]
    #[arg(long, env = "DREDGE_SLOTS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    slots: Option<u16>,
    /// Where others fetch this worker's shuffle files; port 0 picks a free one
    #[arg(long, env = "DREDGE_WORKER_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,
    /// Where others reach this worker [default: --listen]
    #[arg(long, env = "DREDGE_ADVERTISE", value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// Allow an address other than loopback without TLS, and so without authentication
    #[arg(long, env = "DREDGE_INSECURE", value_parser = BoolishValueParser::new())]
    insecure: bool,
}

impl TlsArgs {
    /// Puts the certificates, if there are any, on every port and connection of the process.
    pub fn adopt(&self) -> Result<()> {
        match (&self.tls_cert, &self.tls_key, &self.tls_ca) {
            (None, None, None) if self.tls_name.is_none() => Ok(()),
            (Some(cert), Some(key), Some(ca)) => {
                Tls::load(ca, Some((cert, key)), self.tls_name.clone()).map(Tls::adopt)
            }
            _ => fail!(Request, "mutual TLS needs all of --tls-cert, --tls-key and --tls-ca"),
        }
    }
}

impl CoordinatorArgs {
    fn etcd(&self, own: &TlsArgs) -> Result<Option<EtcdOptions>> {
        let Some(urls) = self.etcd.clone() else { return Ok(None) };
        let identity = self.etcd_cert.as_deref().zip(self.etcd_key.as_deref());
        let identity = identity.or(own.tls_cert.as_deref().zip(own.tls_key.as_deref()));
        let tls = self.etcd_ca.as_ref().or(own.tls_ca.as_ref()).map(|ca| Tls::load(ca, identity, None)).transpose()?;
        if tls.is_none() && urls.contains("https:") {
            fail!(Request, "an etcd at https:// needs --etcd-ca, or --tls-ca");
        }
        Ok(Some(EtcdOptions {
            urls,
            prefix: self.etcd_prefix.clone(),
            lease: Duration::from_secs(self.lease.into()),
            tls,
        }))
    }
}

pub fn coordinate(args: CoordinatorArgs, tls: &TlsArgs, resources: Resources, log: fn(String)) -> Result<()> {
    let options = CoordinatorOptions {
        etcd: args.etcd(tls)?,
        listen: args.listen,
        advertise: args.advertise,
        is_insecure: args.insecure,
        allowed_paths: args.allow_path,
        task_timeout: Duration::from_secs(args.task_timeout.into()),
    };
    let http = args.http.map(|address| http::Server::new(&address, args.http_token.as_deref())).transpose()?;
    let coordinator = Coordinator::bind(&options, resources, log)?;
    if let Some(http) = http {
        log(format!("dashboard on http://{}", http.start(&coordinator)?));
    }
    coordinator.serve()
}

pub fn work(args: WorkerArgs, coordinator: &str, resources: Resources, log: fn(String)) -> Result<()> {
    let options = WorkerOptions {
        coordinator: coordinator.into(),
        slots: args.slots.map_or(resources.threads + 1, usize::from),
        listen: args.listen,
        advertise: args.advertise,
        is_insecure: args.insecure,
    };
    cluster::work(&options, resources, &log)
}
