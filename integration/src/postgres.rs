//! A real Postgres, which a test can crash, pause, fail over, back up and restore.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Uid, User, chown};
use parking_lot::Mutex;

use crate::host::{Host, Process, free_port, tool};

pub struct Postgres {
    process: Mutex<Option<Process>>,
    port: u16,
    host: Arc<Host>,
}

impl Postgres {
    pub fn start(host: &Arc<Host>) -> Postgres {
        let postgres = Postgres { process: Mutex::new(None), port: free_port(), host: host.clone() };
        postgres.make_folder("postgres");
        let init = postgres
            .command("initdb")
            .args([
                "--no-sync",
                "--auth=trust",
                "--username=slipway",
                "--encoding=UTF8",
                "--locale=C",
                "postgres",
            ])
            .output()
            .unwrap();
        assert!(init.status.success(), "initdb failed: {}", String::from_utf8_lossy(&init.stderr));
        postgres.resume();
        postgres
    }

    fn make_folder(&self, name: &str) -> PathBuf {
        let folder = self.host.dir.join(name);
        DirBuilder::new().mode(0o700).create(&folder).unwrap();
        if let Some(user) = Self::user() {
            chown(&folder, Some(user.uid), Some(user.gid)).unwrap();
        }
        folder
    }

    /// Postgres refuses to run as root.
    fn user() -> Option<User> {
        Uid::effective()
            .is_root()
            .then(|| User::from_name("nobody").unwrap().expect("there is no user named nobody"))
    }

    fn command(&self, program: &str) -> Command {
        use std::os::unix::process::CommandExt;
        let mut command = self.host.command(tool(program));
        if let Some(user) = Self::user() {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("postgres://slipway:database-password@{}/postgres", self.address())
    }

    pub fn resume(&self) {
        let process = self.run("postgres", self.port);
        process.await_ready(|| self.try_query("SELECT 1").is_ok());
        *self.process.lock() = Some(process);
    }

    fn run(&self, folder: &str, port: u16) -> Process {
        let mut command = self.command("postgres");
        command.args(["-D", folder, "-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]);
        self.host.spawn(folder, command.args(["-c", "dynamic_shared_memory_type=mmap"]))
    }

    /// Makes a synchronous standby, crashes the primary, and gives the standby its address. That is
    /// read-only until `promote`.
    pub fn fail_over_to_standby(&self) {
        let standby_folder = self.make_folder("standby");
        let mut copy = self.command("pg_basebackup");
        copy.args([
            "--no-sync",
            "--checkpoint=fast",
            "--write-recovery-conf",
            "-D",
            "standby",
            "-d",
            &self.url(),
        ]);
        let copied = copy.output().unwrap();
        assert!(copied.status.success(), "pg_basebackup failed: {}", String::from_utf8_lossy(&copied.stderr));
        let standby = self.run("standby", free_port());
        let state = || {
            self.query(
                "SELECT state, sync_state FROM pg_stat_replication WHERE application_name = 'walreceiver'",
            )
        };
        standby.await_ready(|| state() == "streaming|async");
        self.query("ALTER SYSTEM SET synchronous_standby_names = '*'");
        self.query("SELECT pg_reload_conf()");
        standby.await_ready(|| state() == "streaming|sync");
        // Whatever was acknowledged without the standby lies before this point.
        let written = self.query("SELECT pg_current_wal_lsn()");
        let has_it = format!("SELECT bool_or(flush_lsn >= '{written}') FROM pg_stat_replication");
        standby.await_ready(|| self.query(&has_it) == "t");

        self.crash();
        standby.stop(Signal::SIGINT);
        let primary_folder = self.host.dir.join("postgres");
        std::fs::remove_dir_all(&primary_folder).unwrap();
        std::fs::rename(standby_folder, primary_folder).unwrap();
        self.resume();
    }

    pub fn promote(&self) {
        assert_eq!(self.query("SELECT pg_promote()"), "t");
    }

    /// The postmaster and each of its children, which are in sessions of their own.
    pub fn signal_all(&self, signal: Signal) {
        let process = self.process.lock();
        let postmaster = process.as_ref().unwrap();
        postmaster.signal(signal);
        for child in postmaster.children() {
            kill(child, signal).ok();
        }
    }

    /// As in a crash: the next start recovers from the log.
    pub fn crash(&self) {
        if let Some(process) = self.process.lock().take() {
            process.stop(Signal::SIGQUIT);
        }
    }

    fn psql(&self) -> Command {
        let mut command = self.host.command(tool("psql"));
        command.args([
            "--no-psqlrc",
            "--quiet",
            "--tuples-only",
            "--no-align",
            "-v",
            "ON_ERROR_STOP=1",
            &self.url(),
        ]);
        command
    }

    /// Rows on lines, and columns between bars.
    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        self.try_query(sql).unwrap()
    }

    pub fn try_query(&self, sql: &str) -> Result<String, String> {
        let output = self.psql().args(["-c", sql]).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() {
            Ok(text(&output.stdout))
        } else {
            Err(format!("{sql}: {}", text(&output.stderr)))
        }
    }

    pub fn backup(&self) -> String {
        String::from_utf8(
            self.host
                .command(tool("pg_dump"))
                .args(["--clean", "--if-exists", &self.url()])
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    }

    pub fn restore(&self, backup: &str) {
        // Under a running server this may deadlock with a query, and is then simply done again.
        let file = self.host.write("backup.sql", backup);
        crate::until("the backup is restored", || {
            self.psql().args(["--single-transaction", "-f", &file]).output().unwrap().status.success()
        });
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let Some(process) = self.process.get_mut() else { return };
        process.signal(Signal::SIGQUIT);
        while process.exit_status().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
}
