//! `make demo`.

use std::io::IsTerminal;
use std::time::Instant;

use slipway_integration::host::{binary, tool};
use slipway_integration::{Sandbox, rollouts, showcase, story};

fn main() {
    let started = Instant::now();
    let tell = |step: &str| println!("[{:5.1}s] {step}", started.elapsed().as_secs_f64());
    tell(
        "Starting Postgres, etcd, a Kubernetes control plane, moto as AWS and the Slipway server, all on loopback.",
    );
    let sandbox = Sandbox::with_aws();
    let _agents = story::play(&sandbox, tell);
    for (title, waterfall) in ["Without", "With"].iter().zip(rollouts::compare(&sandbox, tell)) {
        println!("\n{title} pre-warming, `slipway explain pod` shows:\n\n{waterfall}");
    }
    let token = showcase::leave(&sandbox, tell);
    println!("\nThe console is at {}. Sign in with the token\n\n  {token}\n", sandbox.console);
    if !std::io::stdin().is_terminal() || !std::io::stdout().is_terminal() {
        println!("This is no terminal, so the sandbox ends now. In a terminal it stays up.");
        return;
    }

    let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    println!("The sandbox stays up until you press Enter or Ctrl-C. In another terminal, paste:\n");
    for (name, value) in sandbox
        .server
        .environment()
        .into_iter()
        .chain([("KUBECONFIG", sandbox.kubernetes.kubeconfig.clone())])
    {
        println!("  export {name}={}", quoted(&value));
    }
    for (name, path) in [("slipway", binary()), ("kubectl", tool("kubectl")), ("grpcurl", tool("grpcurl"))] {
        println!("  {name}() {{ {} \"$@\"; }}", quoted(&path.to_string_lossy()));
    }
    println!("  slipway status");
    println!("  kubectl get pods -A -o wide");
    println!(
        "  grpcurl -cacert \"$SLIPWAY_CA_FILE\" -H \"authorization: Bearer $(cat \"$SLIPWAY_TOKEN_FILE\")\" {} slipway.v1.ConfigService/List",
        sandbox.server.address
    );
    std::io::stdin().read_line(&mut String::new()).ok();
}
