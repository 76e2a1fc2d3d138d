//! The columns of each listing.

use crate::args::Listed;

pub struct Columns {
    pub all: &'static [&'static str],
    /// How many of them are shown without `-o wide`.
    pub narrow: usize,
}

pub fn columns(what: Listed) -> Columns {
    let (all, narrow): (&[&str], _) = match what {
        Listed::Nodegroups => (
            &[
                "NAME",
                "MIN",
                "MAX",
                "DESIRED",
                "READY",
                "STARTING",
                "DRAINING",
                "STATE",
                "AUTO SCALING GROUP",
                "TYPE",
                "MARKET",
                "USD/H",
                "SOURCE",
            ],
            8,
        ),
        Listed::Autoscalers => (&["NAME", "DRY RUN", "EXPANDERS", "UNNEEDED TIME", "PREWARM"], 5),
        Listed::Checks => (&["NAME", "TYPE", "INTERVAL", "TIMEOUT", "AFTER", "TARGET"], 5),
        Listed::Gates => (
            &["NAME", "MODE", "NAMESPACES", "CHECKS", "HELD", "UNCHECKED", "UNENFORCED IN", "UNCHECKED PODS"],
            7,
        ),
        Listed::Canaries => (
            &[
                "NAME",
                "NAMESPACE",
                "EXPECTED",
                "READY",
                "FAILING",
                "UNCOVERED",
                "PROBLEM",
                "FAILING NODES",
                "UNCOVERED NODES",
            ],
            7,
        ),
        Listed::Notifiers => (&["NAME", "FORMAT", "EVENTS", "WAITING", "DELIVERED", "PROBLEM", "TARGET"], 6),
        Listed::All => (&["KIND", "NAME", "VERSION", "CHANGED", "BY", "SOURCE"], 5),
        Listed::Nodes => (
            &[
                "NAME", "GROUP", "TYPE", "ZONE", "MARKET", "USD/H", "REQUESTS", "AGE", "CANARY", "STAYS",
                "INSTANCE", "REASON",
            ],
            10,
        ),
        Listed::Runs => (
            &[
                "NAMESPACE",
                "WORKLOAD",
                "VERSION",
                "CHECK",
                "STATE",
                "AGE",
                "MESSAGE",
                "ROLE",
                "ATTEMPTS",
                "DECIDED BY",
                "RELEASED",
                "REVISION",
            ],
            7,
        ),
        Listed::Approvals => (
            &[
                "CLUSTER",
                "NAMESPACE",
                "WORKLOAD",
                "VERSION",
                "CHECK",
                "STATE",
                "AGE",
                "IMAGES",
                "OWNERS",
                "REVISION",
                "DECIDED BY",
                "REASON",
            ],
            10,
        ),
        Listed::Decisions => {
            (&["AGE", "SUBJECT", "ACTION", "COUNT", "REASON", "AGENT", "TRACE", "DETAILS"], 5)
        }
        Listed::Agents => (&["TYPE", "INSTANCE", "ROLE", "CONFIG", "SEEN", "VERSION", "REVISION"], 5),
        Listed::Clusters => (&["NAME", "REVISION", "UID"], 3),
    };
    Columns { all, narrow }
}

/// The columns that may be cut short, because no command takes their text.
pub fn prose_columns(what: Listed) -> &'static [&'static str] {
    match what {
        Listed::Nodegroups => &["STATE"],
        Listed::Checks => &["AFTER"],
        Listed::Gates => &["NAMESPACES", "CHECKS", "UNENFORCED IN"],
        Listed::Canaries => &["PROBLEM"],
        Listed::Notifiers => &["EVENTS", "PROBLEM"],
        Listed::Nodes => &["GROUP"],
        Listed::Runs => &["MESSAGE"],
        Listed::Approvals => &["IMAGES", "OWNERS"],
        Listed::Decisions => &["REASON"],
        Listed::Autoscalers | Listed::All | Listed::Agents | Listed::Clusters => &[],
    }
}
