//! The agent's own log. Its format and its level can change while the agent runs.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use anyhow::{Context, Result};
use evenkeel_api::layout;
use evenkeel_config::LogFormat;
use serde_json::{Map, Value};
use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    Registry,
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter, format::Writer},
    layer::SubscriberExt,
    registry::LookupSpan,
    reload,
};

use super::log_writer::{LogFile, LogWriter};
use crate::server::control::LogLevel;

type FilterHandle = reload::Handle<Targets, Registry>;

static IS_JSON: AtomicBool = AtomicBool::new(false);
static FILTER: OnceLock<FilterHandle> = OnceLock::new();

pub fn start() -> Result<()> {
    let file = LogFile::new(layout::AGENT_LOG.into());
    let (subscriber, filter) = subscriber(Arc::new(LogWriter::start(file)?), &IS_JSON);
    tracing::subscriber::set_global_default(subscriber)?;
    FILTER.get_or_init(|| filter);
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

/// The level is not stored, so it lasts until the agent restarts.
pub fn set_level(level: LogLevel) -> Result<()> {
    FILTER.get().context("the log has not been started")?.reload(filter(level))?;
    tracing::info!("the log level is now {level}");
    Ok(())
}

fn subscriber<W>(writer: W, is_json: &'static AtomicBool) -> (impl Subscriber + Send + Sync, FilterHandle)
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    let (filter, handle) = reload::Layer::new(filter(LogLevel::Info));
    let lines = tracing_subscriber::fmt::layer().event_format(Lines { is_json }).with_writer(writer);
    (tracing_subscriber::registry().with(filter).with(lines), handle)
}

/// Libraries stay quiet at every level: they report each refused connection, and could print secrets.
fn filter(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    Targets::new().with_target("evenkeel", level)
}

struct Lines {
    is_json: &'static AtomicBool,
}

impl<S, N> FormatEvent<S, N> for Lines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        if !self.is_json.load(Relaxed) {
            return tracing_subscriber::fmt::format().with_target(false).format_event(context, writer, event);
        }
        let mut fields = JsonFields::default();
        event.record(&mut fields);
        // Every line has these three keys, and no field displaces the time or the level.
        let mut line = fields.0;
        line.insert("time".into(), humantime::format_rfc3339_micros(SystemTime::now()).to_string().into());
        line.insert("level".into(), event.metadata().level().as_str().to_lowercase().into());
        line.entry("message").or_insert("".into());
        writeln!(writer, "{}", Value::Object(line))
    }
}

/// An event's fields, its message among them. Integers and booleans keep their type.
#[derive(Default)]
struct JsonFields(Map<String, Value>);

impl Visit for JsonFields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0.insert(field.name().into(), format!("{value:?}").into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.0.insert(field.name().into(), value.into());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tracing::{debug, error, info, trace, warn};

    use super::*;

    static TEXT: AtomicBool = AtomicBool::new(false);
    static JSON: AtomicBool = AtomicBool::new(true);

    fn logged(is_json: &'static AtomicBool, log: impl FnOnce(&FilterHandle)) -> Vec<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (subscriber, filter) = subscriber(file.reopen().unwrap(), is_json);
        tracing::subscriber::with_default(subscriber, || log(&filter));
        std::fs::read_to_string(file.path()).unwrap().lines().map(String::from).collect()
    }

    #[test]
    fn in_json_each_field_is_a_key_beside_the_time_the_level_and_the_message() {
        let lines = logged(&JSON, |_| {
            warn!(node = %"n2", phase = "a\nb", attempt = 3u32, skew = -1, voter = true, "{} waits", "etcd");
            info!(level = "mine", time = 0);
        });
        let mut lines = Vec::from_iter(lines.iter().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        for line in &mut lines {
            let time = line.as_object_mut().unwrap().remove("time").unwrap();
            humantime::parse_rfc3339(time.as_str().unwrap()).unwrap();
        }
        let with_fields = json!({
            "level": "warn", "message": "etcd waits",
            "node": "n2", "phase": "a\nb", "attempt": 3, "skew": -1, "voter": true,
        });
        assert_eq!(lines, [with_fields, json!({"level": "info", "message": ""})]);
    }

    #[test]
    fn in_text_the_fields_follow_the_message() {
        let lines = logged(&TEXT, |_| info!(node = %"n2", attempt = 3, "etcd waits"));
        assert!(lines[0].ends_with(" INFO etcd waits node=n2 attempt=3"), "{lines:?}");
    }

    #[test]
    fn debug_can_be_turned_on_and_off_and_libraries_stay_quiet() {
        let lines = logged(&TEXT, |handle| {
            for (round, level) in [LogLevel::Info, LogLevel::Debug, LogLevel::Info].into_iter().enumerate() {
                handle.reload(filter(level)).unwrap();
                debug!("round {round}");
                trace!("too much");
                error!(target: "kube_client", "a token");
            }
        });
        assert!(lines.len() == 1 && lines[0].ends_with("DEBUG round 1"), "{lines:?}");
    }
}
