//! What the process takes from its surroundings: processors, memory, a spill folder and signals.

use crate::args::Common;
use dredge_common::control::Control;
use dredge_common::units::parse_size;
use dredge_common::{Error, Kind, Result};
use dredge_worker::Resources;
use std::sync::{Arc, OnceLock};

/// The least of the machine's memory, the control group's limit, and the limit that a pod is told it has.
fn memory_limit() -> Result<u64> {
    let told = std::env::var("DREDGE_MEMORY_LIMIT").ok().map(|text| parse_size(&text)).transpose();
    let told = told.map_err(|error| error.within("DREDGE_MEMORY_LIMIT"))?;
    // SAFETY: `sysconf` only reads.
    let physical =
        unsafe { libc::sysconf(libc::_SC_PHYS_PAGES).max(0) as u64 * libc::sysconf(libc::_SC_PAGESIZE).max(0) as u64 };
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = limits.iter().filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok());
    Ok(limits.chain(told).chain(Some(physical).filter(|bytes| *bytes > 0)).min().unwrap_or(4 << 30))
}

/// Spilling keeps many files open, and the usual soft limit is only 1,024.
fn allow_open_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls use only the struct that they are given.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
    }
}

pub fn resources(common: &Common) -> Result<Resources> {
    allow_open_files();
    let threads =
        common.threads.map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), usize::from);
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .stack_size(16 << 20)
        .build_global()
        .map_err(Error::internal)?;
    if let Some(folder) = &common.spill_dir {
        std::fs::create_dir_all(folder).map_err(|error| {
            Error::new(Kind::Request, format!("cannot use --spill-dir {}: {error}", folder.display()))
        })?;
    }
    Ok(Resources {
        stores: Arc::default(),
        control: Arc::default(),
        memory: common.memory.map_or_else(|| memory_limit().map(|limit| limit / 4 * 3), Ok)?,
        spill_dir: common.spill_dir.clone().unwrap_or_else(std::env::temp_dir),
        threads,
    })
}

/// The first SIGINT or SIGTERM asks the job to stop tidily, and the second ends the process.
pub fn catch_signals(control: &Arc<Control>) {
    static CONTROL: OnceLock<Arc<Control>> = OnceLock::new();
    extern "C" fn handle(signal: libc::c_int) {
        if CONTROL.get().is_none_or(|control| control.interrupt(signal as u8)) {
            // SAFETY: `_exit` may be called in a signal handler.
            unsafe { libc::_exit(128 + signal) }
        }
    }
    CONTROL.get_or_init(|| control.clone());
    // SAFETY: the handler only swaps an atomic, or exits.
    unsafe {
        libc::signal(libc::SIGINT, handle as *const () as libc::sighandler_t);
        libc::signal(libc::SIGTERM, handle as *const () as libc::sighandler_t);
        // A limit on file sizes then fails the write, as a full disk does, instead of killing the process.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
}
