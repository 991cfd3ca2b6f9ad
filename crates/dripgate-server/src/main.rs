//! The `dripgate` command.

mod buckets;
mod commands;
mod config;
mod control;
mod files;
mod gateway;
mod identity;
mod logging;
mod net;
mod problem;
mod reply;
mod state;
mod text;
mod upstream;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use commands::Exit;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Exact rate limiting for services in any language, in memory or shared through Redis
#[derive(Parser)]
#[command(name = "dripgate", version)]
#[command(after_help = "\
Examples:
  dripgate replay limits.toml access.log --suggest
  dripgate check limits.toml
  dripgate serve limits.toml --listen :8080 --upstream http://127.0.0.1:3000
  dripgate inspect alice

Exit status:
  0  done
  1  failed, as on a bad file or a store that is out of reach
  2  wrong arguments
  3  done, and found what --strict or --max-refused forbids")]
enum Command {
    /// Serve the decision API and forward auth, and with --listen a gateway
    Serve(Box<config::ServeOptions>),
    /// Try rules on access logs, and find limits that fit the traffic
    Replay(commands::Replay),
    /// Check a rules file, and state the worst burst that each limit allows
    Check(commands::Check),
    /// Show which rules apply to a request, and why the others do not
    Explain(commands::Explain),
    /// Show how a caller's buckets stand
    Inspect(commands::Inspect),
    /// Forget a caller's usage, and lift any ban
    Reset(commands::Reset),
    /// Give a caller tokens, up to each limit's capacity
    Add(commands::Add),
    /// Write the public limits as a Markdown table
    Docs(commands::Docs),
    /// Make an API key, and its entry for the key file
    ApiKey(commands::NewKey),
    /// Write a shell's completion script
    #[command(after_help = "\
Examples:
  dripgate completions bash > ~/.local/share/bash-completion/completions/dripgate
  dripgate completions fish > ~/.config/fish/completions/dripgate.fish")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Command {
    fn run(self) -> Result<Exit> {
        match self {
            Self::Replay(replay) => return replay.run(),
            Self::Check(check) => return check.run(),
            Self::Serve(options) => commands::serve::run(*options)?,
            Self::Explain(explain) => explain.run()?,
            Self::Inspect(inspect) => inspect.run()?,
            Self::Reset(reset) => reset.run()?,
            Self::Add(add) => add.run()?,
            Self::Docs(docs) => docs.run()?,
            Self::ApiKey(new_key) => new_key.run()?,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "dripgate", &mut script);
                commands::print(script)?;
            }
        }
        Ok(Exit::Success)
    }
}

fn main() -> ExitCode {
    match Command::parse().run() {
        Ok(Exit::Success) => ExitCode::SUCCESS,
        Ok(Exit::CheckFailed) => ExitCode::from(3),
        Err(error) => {
            // If standard error is closed, the exit status still reports the failure.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
