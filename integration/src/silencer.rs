//! A relay whose connections can go silent: they stay open, and nothing more comes through.

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::host::{Task, block_on};

pub struct Silencer {
    pub address: String,
    /// Every change silences the open connections. While it is true, new ones are silent too.
    is_silent: watch::Sender<bool>,
    _task: Task,
}

impl Silencer {
    pub fn start(backend: &str) -> Silencer {
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let is_silent = watch::Sender::new(false);
        let (switch, backend) = (is_silent.clone(), backend.to_owned());
        let _task = Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(relay(client, backend.clone(), switch.subscribe()));
            }
        });
        Silencer { address, is_silent, _task }
    }

    /// As when a NAT gateway forgets its connections: new ones work.
    pub fn silence_open_connections(&self) {
        self.is_silent.send_replace(false);
    }

    /// Until `silence_open_connections` lets new ones through again.
    pub fn silence_all(&self) {
        self.is_silent.send_replace(true);
    }
}

async fn relay(mut client: TcpStream, backend: String, mut is_silent: watch::Receiver<bool>) {
    let Ok(mut backend) = TcpStream::connect(backend).await else { return };
    for stream in [&client, &backend] {
        stream.set_nodelay(true).ok();
    }
    if !*is_silent.borrow_and_update() {
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut client, &mut backend) => return,
            _ = is_silent.changed() => {}
        }
    }
    std::future::pending().await
}
