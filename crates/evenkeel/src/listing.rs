//! Lists, as a table or as JSON.

use std::process::ExitCode;

use serde::Serialize;

use crate::{
    failure::{Failure, Outcome},
    output,
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Listing {
    /// For people, or for programs
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

impl Listing {
    pub fn print<T: Serialize>(&self, items: &[T], as_table: impl Fn(&[T]) -> String) -> Outcome {
        self.print_one(items, as_table)
    }

    pub fn print_one<T: Serialize + ?Sized>(&self, item: &T, as_text: impl Fn(&T) -> String) -> Outcome {
        output::data(match self.output {
            Format::Text => as_text(item),
            Format::Json => serde_json::to_string_pretty(item).map_err(anyhow::Error::from)? + "\n",
        })?;
        Ok(ExitCode::SUCCESS)
    }

    /// For a command that only checks something. On success, `verdict` is the message to print.
    pub fn judge(&self, verdict: Result<String, Failure>) -> Outcome {
        if self.output == Format::Json {
            let json = verdict.as_ref().map_or_else(Failure::as_json, |_| serde_json::json!({"ok": true}));
            output::data(format!("{json:#}\n"))?;
        }
        output::note(verdict?);
        Ok(ExitCode::SUCCESS)
    }
}

/// Each column is as wide as its widest cell.
pub fn table<const COLUMNS: usize>(heads: [&str; COLUMNS], rows: impl Iterator<Item = [String; COLUMNS]>) -> String {
    let rows: Vec<_> = std::iter::once(heads.map(String::from)).chain(rows).collect();
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; COLUMNS]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

pub fn yes_or_no(truth: bool) -> String {
    if truth { "yes" } else { "no" }.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_follow_the_widest_cell_and_no_line_ends_in_spaces() {
        let rows = [["a-long-name", ""], ["é", "why"]].map(|row| row.map(String::from));
        let lines = ["NAME          REASON", "a-long-name", "é             why", ""];
        assert_eq!(table(["NAME", "REASON"], rows.into_iter()), lines.join("\n"));
    }
}
