//! A worker together with the processes that it started: finding them, and ending them.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// Linux gives CPU times in hundredths of a second.
const TICK: Duration = Duration::from_millis(10);

pub struct Member {
    pub id: u32,
    parent: u32,
    /// The CPU time that it used itself.
    pub own_time: Duration,
    /// The CPU time of its children that have ended.
    pub time_of_ended_children: Duration,
}

/// The process and all its descendants. The list is empty on a system without `/proc`.
pub fn members(root: u32) -> Vec<Member> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut others = Vec::from_iter(ids.filter_map(read_member));
    let mut family = Vec::from_iter(others.extract_if(.., |member| member.id == root));
    let mut searched = 0;
    while let Some(parent) = family.get(searched).map(|member| member.id) {
        family.extend(others.extract_if(.., |member| member.parent == parent));
        searched += 1;
    }
    family
}

fn read_member(id: u32) -> Option<Member> {
    let line = std::fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    // The second field is the name, which may hold anything. proc(5) numbers the fields from 1.
    let fields = Vec::from_iter(line.rsplit_once(") ")?.1.split(' '));
    let field = |number: usize| fields.get(number - 3)?.parse::<u32>().ok();
    Some(Member {
        id,
        parent: field(4)?,
        own_time: TICK * field(14)? + TICK * field(15)?,
        time_of_ended_children: TICK * field(16)? + TICK * field(17)?,
    })
}

/// Kills a running worker, its process group, and the descendants that left the group.
pub fn kill_all(worker: u32) {
    let members = members(worker);
    members.iter().for_each(|member| kill_process(member.id));
    kill_group(worker);
}

#[cfg(unix)]
fn kill_process(id: u32) {
    if let Some(process) = rustix::process::Pid::from_raw(id as i32) {
        let _ = rustix::process::kill_process(process, rustix::process::Signal::KILL);
    }
}

#[cfg(unix)]
pub fn kill_group(id: u32) {
    if let Some(group) = rustix::process::Pid::from_raw(id as i32) {
        let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
    }
}

#[cfg(not(unix))]
fn kill_process(_: u32) {}

#[cfg(not(unix))]
pub fn kill_group(_: u32) {}

/// A small process that ends a worker if the runner is killed outright, so that a hung kernel does
/// not go on holding the GPU. It waits on a pipe that only the runner holds open.
pub struct Watchdog(Child);

impl Watchdog {
    /// A run can go on without its watchdog, so a failure to start one is no error.
    pub fn start(worker: u32) -> Option<Self> {
        let mut command = Command::new(std::env::current_exe().ok().filter(|_| cfg!(unix))?);
        command.args(["watchdog", &worker.to_string()]);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // A signal to the runner's whole group must not reach it.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.spawn().ok().map(Self)
    }

    /// The work of the watchdog's own process.
    pub fn watch(worker: u32) {
        let _ = std::io::stdin().read_to_end(&mut Vec::new());
        kill_all(worker);
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
