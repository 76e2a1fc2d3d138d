//! W3C trace context. Ids can be derived, so that any process, before or after a restart, finds a
//! revision's trace without being told.

use std::fmt;

use crate::text::digest;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Context {
    pub trace: u128,
    pub span: u64,
    pub sampled: bool,
}

fn derive(purpose: &str, seed: &str) -> u128 {
    u128::from_str_radix(&digest([purpose, seed], 32), 16).unwrap_or(1)
}

impl Context {
    /// `None` for anything but a valid `traceparent`.
    pub fn parse(text: &str) -> Option<Context> {
        let mut parts: Vec<&str> = text.trim().split('-').collect();
        match parts[0] {
            "00" => {}
            "ff" => return None,
            // A later version may add fields.
            _ => parts.truncate(4),
        }
        let is_hex = |part: &&str| part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        if !parts.iter().map(|part| part.len()).eq([2, 32, 16, 2]) || !parts.iter().all(is_hex) {
            return None;
        }
        let trace = u128::from_str_radix(parts[1], 16).ok()?;
        let span = u64::from_str_radix(parts[2], 16).ok()?;
        let flags = u8::from_str_radix(parts[3], 16).ok()?;
        if trace == 0 || span == 0 {
            return None;
        }
        Some(Context { trace, span, sampled: flags & 1 == 1 })
    }

    /// The span of a revision: within the pipeline's trace if it gave one, else the root of its own.
    pub fn of_revision(id: &str, pipeline: &str) -> Context {
        Context::derived(Context::parse(pipeline).as_ref(), id)
    }

    /// A span whose ids follow from `seed`: under `parent`, or the root of a trace of its own.
    pub fn derived(parent: Option<&Context>, seed: &str) -> Context {
        let own = Context { trace: derive("trace", seed), span: derive("span", seed) as u64, sampled: true };
        parent.map_or(own, |parent| Context { span: own.span, ..*parent })
    }

    pub fn trace_id(&self) -> String {
        format!("{:032x}", self.trace)
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace, self.span, u8::from(self.sampled))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipelines_context_is_followed_only_when_it_is_valid() {
        let pipeline = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-00";
        assert_eq!(Context::parse(pipeline).unwrap().to_string(), pipeline);
        let within = Context::of_revision("r", pipeline);
        assert_eq!((within.trace_id().as_str(), within.sampled), (&pipeline[3..35], false));
        for invalid in [
            "",
            "00-0123",
            &pipeline.to_uppercase(),
            "00-00000000000000000000000000000000-0123456789abcdef-01",
        ] {
            assert_eq!(Context::of_revision("r", invalid), Context::of_revision("r", ""), "{invalid}");
        }
    }
}
