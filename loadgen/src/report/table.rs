//! A table that prints as aligned text or as Markdown.

pub struct Table {
    /// The first row is the header.
    rows: Vec<Vec<String>>,
    /// Columns from this one on hold figures, and are aligned right.
    first_figure: usize,
}

/// Makes text from a server or a file harmless on a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|character| if character.is_control() { ' ' } else { character }).collect()
}

/// Makes text from a server or a file show as itself in Markdown.
pub fn markdown_text(text: &str) -> String {
    let escape =
        |character| "\\`*_[]<>|&~".contains(character).then_some('\\').into_iter().chain([character]);
    printable(text).chars().flat_map(escape).collect()
}

impl Table {
    pub fn new<'a>(labels: &[&'a str], figures: impl IntoIterator<Item = &'a str>) -> Self {
        let header = labels.iter().copied().chain(figures).map(str::to_owned).collect();
        Self { rows: vec![header], first_figure: labels.len() }
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }

    pub fn is_empty(&self) -> bool {
        self.rows.len() == 1
    }

    pub fn text(&self) -> String {
        self.padded(printable).iter().map(|row| row.join("  ").trim_end().to_owned() + "\n").collect()
    }

    pub fn markdown(&self) -> String {
        let mut rows = self.padded(markdown_text);
        let rule = |column| if column < self.first_figure { "---" } else { "--:" }.to_owned();
        rows.insert(1, (0..rows[0].len()).map(rule).collect());
        rows.iter().map(|row| format!("| {} |\n", row.join(" | "))).collect()
    }

    fn padded(&self, escape: fn(&str) -> String) -> Vec<Vec<String>> {
        let mut rows: Vec<Vec<String>> = vec![Vec::new(); self.rows.len()];
        for column in 0..self.rows[0].len() {
            let cells: Vec<String> = self.rows.iter().map(|row| escape(&row[column])).collect();
            let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
            for (row, cell) in rows.iter_mut().zip(cells) {
                row.push(if column < self.first_figure {
                    format!("{cell:<width$}")
                } else {
                    format!("{cell:>width$}")
                });
            }
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_servers_text_stays_text() {
        let mut table = Table::new(&["a"], ["b"]);
        table.push(["<i>|\n".to_owned(), "\x1b10".to_owned()]);
        assert_eq!(table.text(), "a        b\n<i>|    10\n");
        assert_eq!(table.markdown(), "| a        |   b |\n| --- | --: |\n| \\<i\\>\\|  |  10 |\n");
    }
}
