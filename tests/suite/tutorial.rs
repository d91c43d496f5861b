//! Follows `docs/tutorial.md` as a reader would, and holds what it shows against what happens.
//!
//! In a `console` block, each line after `$ ` is a command, and the lines below it are its output.
//! A command must succeed unless the next one is `echo $?`. A `diff` block is an edit of the program.

use std::fs;

use crate::stack::Stack;
use crate::{Suite, Tier, sandbox};

const PROGRAM: &str = "transfer.c";
const SHOW_STATUS: &str = "echo $?";
/// The script prints this after each step, and then the step's exit status.
const END_OF_STEP: char = '\x1e';

struct Step {
    command: String,
    output: String,
}

fn steps(page: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for block in page.split("\n```").skip(1).step_by(2) {
        match block.split_once('\n').expect("a block is empty") {
            ("console", session) => steps.extend(commands(session)),
            ("diff", diff) => steps.push(edit(diff)),
            // The workflow is for GitHub to run. The script that it calls is among the commands.
            ("yaml", _) => {}
            (language, _) => panic!("nothing checks a block of the kind {language:?}"),
        }
    }
    steps
}

fn commands(session: &str) -> impl Iterator<Item = Step> {
    session.strip_prefix("$ ").expect("a console block lacks its first command").split("\n$ ").map(|text| {
        let (command, output) = text.split_once('\n').unwrap_or((text, ""));
        Step { command: command.into(), output: output.into() }
    })
}

/// The step fails unless the program has the lines that the diff starts from.
fn edit(diff: &str) -> Step {
    let quoted_side = |other_side: char| {
        let lines = diff.lines().filter(|line| !line.starts_with(other_side));
        let text = lines.map(|line| line.get(1..).unwrap_or("")).collect::<Vec<_>>().join("\n");
        format!("'{}'", text.replace('\'', r"'\''"))
    };
    let (old, new) = (quoted_side('+'), quoted_side('-'));
    let replace = r#"[[ $text == *"$old"* ]] && printf '%s\n' "${text/"$old"/"$new"}""#;
    Step {
        command: format!("old={old} new={new} text=$(<{PROGRAM}); {replace} >{PROGRAM}"),
        output: "".into(),
    }
}

fn must_succeed(steps: &[Step], index: usize) -> bool {
    steps.get(index + 1).is_none_or(|next| next.command != SHOW_STATUS)
}

/// One shell runs all the steps, so that `cd` and `$?` carry over as they do for the reader.
fn script(steps: &[Step]) -> String {
    let mut script = format!(
        "set +eu +o pipefail; exec 2>&1; cd /mnt
        end_step() {{ local status=$?; echo \"{END_OF_STEP}$status{END_OF_STEP}\"; return $status; }}\n"
    );
    for (index, step) in steps.iter().enumerate() {
        // After an edit that has failed, the next run could hang on the bug that is left.
        let on_failure = if must_succeed(steps, index) { " || exit" } else { "" };
        script += &format!("{}\nend_step{on_failure}\n", step.command);
    }
    script
}

/// Masks what differs between runs. White space does not count, because the page wraps long lines.
fn masked(output: &str) -> String {
    let words: Vec<_> = output.split_whitespace().collect();
    let mask = |(index, &word): (usize, &&str)| {
        let is_hex = |digits: &str| digits.chars().all(|it| it.is_ascii_hexdigit());
        if word.trim_end_matches(')').strip_prefix("0x").is_some_and(is_hex) {
            "ADDRESS-OR-KEY".into()
        } else if word.len() == 16 && is_hex(word) {
            "GUID".into()
        } else if words[..index].ends_with(&["(transfer"]) {
            word.replace(|it: char| it.is_ascii_digit(), "")
        } else if matches!(words[index + 1..], ["packet" | "packets", "sent", "again", ..]) {
            "COUNT".into()
        } else {
            word.to_owned()
        }
    };
    words.iter().enumerate().map(mask).collect::<Vec<_>>().join(" ")
}

fn follow_the_tutorial(stack: Stack) {
    let steps = steps(&fs::read_to_string(sandbox::stage_directory().join("docs/tutorial.md")).unwrap());
    assert!(steps.iter().any(|step| step.command.starts_with("softefa pair")), "the page runs nothing");

    let transcript = sandbox::run(stack, &script(&steps)).stdout;
    let mut results = transcript.split(END_OF_STEP);
    for (index, Step { command, output }) in steps.iter().enumerate() {
        let (Some(printed), Some(status)) = (results.next(), results.next()) else {
            panic!("the shell ended at `{command}`:\n{transcript}");
        };
        assert_eq!(masked(printed), masked(output), "the output of `{command}` was:\n{printed}");
        if must_succeed(&steps, index) {
            assert_eq!(status, "0", "the exit status of `{command}`");
        }
    }
}

pub fn add(suite: &mut Suite) {
    for stack in [Stack::Host, Stack::Debian13] {
        suite.add(Tier::Quick, stack, "tutorial::does_what_it_shows", move || follow_the_tutorial(stack));
    }
}
