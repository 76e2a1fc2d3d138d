use std::process::Command;
use std::sync::Arc;

use nix::sys::signal::Signal;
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
        let data = host.dir.join("postgres");
        std::fs::create_dir(&data).unwrap();
        Self::user().into_iter().for_each(|user| chown(&data, Some(user.uid), Some(user.gid)).unwrap());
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

    /// Postgres refuses to run as root.
    fn user() -> Option<User> {
        Uid::effective()
            .is_root()
            .then(|| User::from_name("nobody").unwrap().expect("there is no user named nobody"))
    }

    fn command(&self, program: &str) -> Command {
        use std::os::unix::process::CommandExt;
        let mut command = self.host.command(tool(program));
        Self::user().into_iter().for_each(|user| _ = command.uid(user.uid.as_raw()).gid(user.gid.as_raw()));
        command
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("postgres://slipway:database-password@{}/postgres", self.address())
    }

    pub fn resume(&self) {
        let mut command = self.command("postgres");
        command.args([
            "-D",
            "postgres",
            "-h",
            "127.0.0.1",
            "-k",
            "",
            "-p",
            &self.port.to_string(),
            "-c",
            "dynamic_shared_memory_type=mmap",
        ]);
        let process = self.host.spawn("postgres", &mut command);
        process.await_ready(|| self.psql().args(["-c", "SELECT 1"]).output().unwrap().status.success());
        *self.process.lock() = Some(process);
    }

    /// As in a crash: the next start recovers from the log.
    pub fn crash(&self) {
        self.process.lock().take().into_iter().for_each(|process| _ = process.stop(Signal::SIGQUIT));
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
        self.process.get_mut().iter().for_each(|process| process.signal(Signal::SIGQUIT));
        while self.process.get_mut().as_ref().is_some_and(|process| process.exit_status().is_none()) {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
}
