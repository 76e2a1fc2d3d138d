//! A temporary folder and the processes that run in it. Both go when the host does, however it ends.

use std::fs::{File, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

/// Waits for its input to close, which it does even if this process is killed. SIGQUIT comes first
/// because Postgres then frees its shared memory.
const WATCHDOG: &str = r#"trap '' INT TERM HUP; cat >/dev/null; kill -QUIT -"$1"; sleep 0.3; kill -KILL -"$1"; rm -rf "$2" || { sleep 1; rm -rf "$2"; }"#;

pub struct Host {
    pub dir: PathBuf,
    /// Leads the process group that every other process joins.
    anchor: Child,
    watchdog: Child,
    started: AtomicU32,
}

pub fn tool(name: &str) -> PathBuf {
    let tools = std::env::var_os("SLIPWAY_TOOLS")
        .expect("SLIPWAY_TOOLS is not set; run this through `make test` or `make demo`");
    let path = Path::new(&tools).join("bin").join(name);
    assert!(path.exists(), "{} is missing; run `make tools`", path.display());
    path
}

/// The built `slipway`, which lies beside the demo and one folder above the tests.
pub fn binary() -> PathBuf {
    let found = std::env::current_exe()
        .unwrap()
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join("slipway"))
        .find(|path| path.is_file());
    found.expect("the slipway binary has not been built; run this through `make test` or `make demo`")
}

/// Ports come from below the range that the kernel hands to outgoing connections, and never twice.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| rand::random_range(0..20_000).into());
    let mut ports =
        std::iter::repeat_with(|| 12_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 20_000) as u16);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

impl Host {
    pub fn new() -> Arc<Host> {
        rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
        let dir = tempfile::Builder::new().prefix("slipway-").tempdir().unwrap().keep();
        std::fs::set_permissions(&dir, Permissions::from_mode(0o711)).unwrap();
        std::fs::create_dir(dir.join("logs")).unwrap();
        let anchor = Command::new("cat")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .current_dir(&dir)
            .process_group(0)
            .spawn()
            .unwrap();
        let mut watchdog = Command::new("sh");
        watchdog
            .args(["-c", WATCHDOG, "sh", &anchor.id().to_string()])
            .arg(&dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Arc::new(Host {
            watchdog: watchdog.process_group(0).spawn().unwrap(),
            dir,
            anchor,
            started: AtomicU32::new(0),
        })
    }

    pub fn path(&self, name: &str) -> String {
        self.dir.join(name).to_str().unwrap().to_owned()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        std::fs::write(self.dir.join(name), contents).unwrap();
        self.path(name)
    }

    /// A command that sees nothing of the caller's environment: no proxy, kubeconfig or AWS profile.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", &self.dir)
            .env("AWS_EC2_METADATA_DISABLED", "true");
        command.envs([
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "test"),
            ("AWS_REGION", crate::aws::REGION),
        ]);
        command.current_dir(&self.dir).stdin(Stdio::null()).process_group(self.anchor.id().cast_signed());
        command
    }

    pub fn spawn(&self, name: &str, command: &mut Command) -> Process {
        let log = self
            .dir
            .join("logs")
            .join(format!("{:02}-{name}.log", self.started.fetch_add(1, Ordering::Relaxed)));
        let file = File::create(&log).unwrap();
        let child = command
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Process { child: child.into(), log }
    }

    /// Writes `NAME-ca.crt`, and `NAME.crt` and `NAME.key` for 127.0.0.1. Returns the authority's PEM.
    pub fn certificates(&self, name: &str) -> String {
        let (ca_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.distinguished_name.push(DnType::CommonName, format!("{name} authority"));
        let ca_pem = ca.self_signed(&ca_key).unwrap().pem();
        let leaf = CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()])
            .unwrap()
            .signed_by(&key, &Issuer::new(ca, ca_key))
            .unwrap();
        self.write(&format!("{name}.crt"), leaf.pem());
        self.write(&format!("{name}.key"), key.serialize_pem());
        self.write(&format!("{name}-ca.crt"), &ca_pem);
        ca_pem
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let kept = binary()
                .with_file_name("sandbox-logs")
                .join(std::thread::current().name().unwrap_or("sandbox").replace("::", "-"));
            std::fs::remove_dir_all(&kept).ok();
            std::fs::create_dir_all(&kept).ok();
            for log in std::fs::read_dir(self.dir.join("logs")).into_iter().flatten().flatten() {
                std::fs::copy(log.path(), kept.join(log.file_name())).ok();
            }
            eprintln!("the sandbox's logs are in {}", kept.display());
        }
        self.watchdog.wait().ok();
        self.anchor.wait().ok();
    }
}

/// Killed when dropped.
pub struct Process {
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock();
        if child.try_wait().unwrap().is_none() {
            kill(Pid::from_raw(child.id().cast_signed()), signal).ok();
        }
    }

    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    pub fn children(&self) -> Vec<Pid> {
        let line = format!("PPid:\t{}", self.id());
        let child = |entry: std::fs::DirEntry| {
            let id = entry.file_name().to_str()?.parse().ok()?;
            let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
            status.lines().any(|found| found == line).then(|| Pid::from_raw(id))
        };
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(child).collect()
    }

    /// The time that its threads have spent on a CPU.
    pub fn cpu_time(&self) -> std::time::Duration {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        // In hundredths of a second, in user mode and in the kernel.
        let ticks = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2);
        std::time::Duration::from_millis(10 * ticks.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().unwrap()
    }

    #[track_caller]
    pub fn stop(&self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        crate::eventually("the process has ended", || self.exit_status(), Option::is_some).unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits until `is_ready`, and fails at once with the log if the process ends first.
    #[track_caller]
    pub fn await_ready(&self, mut is_ready: impl FnMut() -> bool) {
        crate::until(&format!("{} says ready", self.log.display()), || {
            assert!(self.exit_status().is_none(), "{} ended:\n{}", self.log.display(), self.log());
            is_ready()
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        child.kill().ok();
        child.wait().ok();
    }
}

/// Runs the sandbox's background work, and the calls of its blocking API.
pub fn runtime() -> &'static tokio::runtime::Runtime {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> =
        LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    &RUNTIME
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    runtime().block_on(work)
}

/// Background work that ends when this is dropped.
pub struct Task(tokio::task::JoinHandle<()>);

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Task {
        Task(runtime().spawn(work))
    }

    /// Serves `routes` on a free port, and returns the URL.
    pub fn serve(routes: axum::Router) -> (Task, String) {
        let listener = block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        (Task::spawn(async { axum::serve(listener, routes).await.unwrap() }), url)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
        while !self.0.is_finished() {
            std::thread::yield_now();
        }
    }
}

pub fn http() -> &'static reqwest::Client {
    static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
        reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).tls_certs_only([]).build().unwrap()
    });
    &CLIENT
}

/// The body, if the URL answers with success.
pub fn fetch(url: &str) -> Option<String> {
    block_on(async {
        http()
            .get(url)
            .timeout(std::time::Duration::from_secs(10))
            .send()
            .await
            .ok()?
            .error_for_status()
            .ok()?
            .text()
            .await
            .ok()
    })
}

/// The most memory that a process has had resident, in MiB.
pub fn peak_memory(process: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    kib.unwrap() / 1024.0
}
