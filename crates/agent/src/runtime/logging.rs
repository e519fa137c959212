//! The agent's own log.

use std::{
    fmt,
    fs::OpenOptions,
    os::unix::fs::OpenOptionsExt,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use anyhow::{Context, Result};
use evenkeel_api::layout;
use evenkeel_config::LogFormat;
use serde_json::json;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    layer::SubscriberExt,
    registry::LookupSpan,
};

static IS_JSON: AtomicBool = AtomicBool::new(false);

pub fn start() -> Result<()> {
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(layout::AGENT_LOG);
    let file = file.with_context(|| format!("cannot open {}", layout::AGENT_LOG))?;
    let lines = tracing_subscriber::fmt::layer().event_format(Lines).with_writer(Mutex::new(file));
    // Libraries stay quiet: they report each refused connection, and could print what they send.
    let ours = Targets::new().with_target("evenkeel", Level::INFO);
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(ours))?;
    // A task that has panicked would be missing from then on. A new agent has them all.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("the agent ends: {panic}");
        std::process::abort();
    }));
    Ok(())
}

pub fn choose(format: LogFormat) {
    IS_JSON.store(format == LogFormat::Json, Relaxed);
}

struct Lines;

impl<S, N> FormatEvent<S, N> for Lines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        if !IS_JSON.load(Relaxed) {
            return tracing_subscriber::fmt::format().with_target(false).format_event(context, writer, event);
        }
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let level = event.metadata().level().as_str().to_lowercase();
        writeln!(writer, "{}", json!({"time": time, "level": level, "message": message}))
    }
}
