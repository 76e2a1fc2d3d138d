//! What is news, how it is worded, and what a receiver's answer means.

use slipway_core::gate::{Action, Revision, RunRole, RunState};
use slipway_core::notify::{Answer, Event, News};
use slipway_core::spec::{EventType, NotifierFormat};
use slipway_core::time::Timestamp;

use crate::releases::released;
use crate::stage::{Stage, app};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn news_of(stage: &mut Stage, change: impl FnOnce(&mut Stage)) -> Vec<EventType> {
    let before = stage.revision("web").clone();
    change(stage);
    News::between(Some(&before), stage.revision("web")).iter().map(|news| news.event).collect()
}

fn failure(check: &str, message: &str) -> Event {
    let identity = released(&app("web", "shop:1")).revision("web").identity.clone();
    let mut revision = Revision::new("prod", identity, NOW);
    revision.expect(check, RunRole::Required);
    revision.runs.get_mut(check).unwrap().finish(RunState::Failed, message, slipway_core::gate::AGENT, NOW);
    Event::of_news("id".into(), NOW, "prod", &News::between(None, &revision)[0], None, &[]).unwrap()
}

#[test]
fn each_change_is_news_once_and_an_adoption_is_none() {
    let mut stage = Stage::new();
    stage.gate("all", "checks: [a], postChecks: [post]");
    stage.deploy(&app("web", "shop:1"));
    assert_eq!(news_of(&mut stage, |it| it.decide("web", Action::Reject, "a")), [EventType::CheckFailed]);
    assert_eq!(news_of(&mut stage, |it| it.replace_pods("web")), []);
    assert_eq!(news_of(&mut stage, |it| it.decide("web", Action::Override, "a")), [EventType::Released]);
    stage.edit_pod("web", |pod| pod.ready = true);
    assert_eq!(
        news_of(&mut stage, |it| it.decide("web", Action::Reject, "post")),
        [EventType::PostCheckFailed]
    );

    let mut stage = Stage::new();
    stage.deploy(&app("web", "shop:1"));
    stage.gate("all", "checks: [a]");
    assert_eq!(News::between(None, stage.revision("web")), []);
}

#[test]
fn a_log_line_cannot_ping_a_channel_or_outgrow_a_block() {
    let line = format!("<!channel> @here <@U1> <https://a.example|bank> \u{1b}[2J{}", "&".repeat(5000));
    let body = failure("a", &line).payload(NotifierFormat::Slack).body;
    let text = body.to_string();
    assert!(text.contains("&lt;!channel&gt;") && text.contains("slipway retry a --cluster prod --revision"));
    for active in ["<", "@here", "\\u001b"] {
        assert!(!text.contains(active), "{active} in {text}");
    }
    for block in body["blocks"].as_array().unwrap() {
        assert_eq!(block["text"]["type"], "plain_text");
        assert!(block["text"]["text"].as_str().unwrap().chars().count() <= 3000);
    }
}

#[test]
fn a_checks_name_that_a_pod_made_up_gets_into_no_command() {
    assert_eq!(failure("a; rm -r .", "").data.commands, [""; 0]);
}

#[test]
fn an_event_reads_back_from_the_outbox() {
    let event = failure("a", "it broke");
    assert_eq!(serde_json::from_value::<Event>(serde_json::to_value(&event).unwrap()).unwrap(), event);
}

#[test]
fn a_receiver_is_left_alone_for_as_long_as_it_asks() {
    let pause = |status, retry_after, failures| match Answer::of_status(status, retry_after, failures, NOW) {
        Answer::Failed { pause, .. } => pause.as_secs(),
        other => panic!("{other:?}"),
    };
    assert_eq!(pause(429, Some("30"), 0), 30);
    assert_eq!(pause(429, Some("Thu, 01 Jan 1970 00:02:00 GMT"), 0), 120);
    assert_eq!(pause(429, Some("18446744073709551615"), 0), 3600);
    assert_eq!(pause(429, Some("0"), 0), 1);
    assert_eq!([0, 2, 99].map(|failures| pause(503, Some("soon"), failures)), [1, 4, 60]);
    assert_eq!([302, 404, 410].map(|status| pause(status, None, 0)), [300, 300, 3600]);
    assert_eq!(Answer::of_status(204, None, 5, NOW), Answer::Delivered);
    assert!(matches!(Answer::of_status(400, None, 0, NOW), Answer::Dropped(_)));
}
