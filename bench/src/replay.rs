//! The `replay` suite: `dripgate replay` on generated logs, against a million lines a second.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::Value;
use tempfile::TempDir;

use crate::options::Options;
use crate::report::{Scorecard, Table, Target, grouped};

const LINES: usize = 500_000;
const CLIENTS: u32 = 10_000;
const LINES_PER_LOGGED_SECOND: usize = 500;
const TARGET_PER_SECOND: f64 = 1e6;
/// 2026-03-01T12:00:00Z
const NOON: usize = 1_772_366_400;
const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0";
const RULES: &str = "[[rule]]\nname = 'api'\nmatch = ['/api/**']\nlimits.minute = '100/min'";

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Combined,
    Gzipped,
    Nginx,
    Caddy,
    Traefik,
}

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    let lines = options.size(LINES);
    let caption = format!(
        "{} lines from up to {} clients under one rule, from the command's start to its exit.",
        grouped(lines),
        grouped(CLIENTS as usize)
    );
    let mut table = Table::new("Replay", &caption, &["Lines a second", "Against a million"]);
    let cases = [
        ("replay, combined", Format::Combined),
        ("replay, combined, gzipped", Format::Gzipped),
        ("replay, nginx JSON", Format::Nginx),
        ("replay, Caddy JSON", Format::Caddy),
        ("replay, Traefik JSON", Format::Traefik),
    ];
    for (case, format) in cases.into_iter().filter(|(case, _)| options.selects(case)) {
        let directory = TempDir::new().expect("there is a temporary directory");
        write_files(directory.path(), format, lines).expect("it is writable");
        let [rounds] = options.alternate(|_| lines_per_second(directory.path(), lines));
        let speed = rounds.median(|speed| *speed);
        let held = scorecard.hold(case, "speed", speed / TARGET_PER_SECOND, Target::AtLeast(1.0));
        table.row(case, &[grouped(speed as usize), held]);
    }
}

fn lines_per_second(directory: &Path, lines: usize) -> f64 {
    let this_program = std::env::current_exe().expect("this program has a path");
    let mut command = Command::new(this_program.with_file_name("dripgate"));
    command.args(["replay", "limits.toml", "log", "--json"]).current_dir(directory);
    let start = Instant::now();
    let output = command.stderr(Stdio::inherit()).output().expect("dripgate is built");
    let seconds = start.elapsed().as_secs_f64();
    let report: Value = serde_json::from_slice(&output.stdout).expect("the replay succeeds");
    assert_eq!(report["rules"][0]["requests"], lines, "the rule judges every line");
    lines as f64 / seconds
}

fn write_files(directory: &Path, format: Format, lines: usize) -> io::Result<()> {
    fs::write(directory.join("limits.toml"), RULES)?;
    let file = File::create(directory.join("log"))?;
    if format != Format::Gzipped {
        return write_log(file, format, lines);
    }
    let mut packed = GzEncoder::new(file, Compression::default());
    write_log(&mut packed, format, lines)?;
    packed.try_finish()
}

/// A few clients send most requests and are refused, and one line in fifty is a second late.
fn write_log(file: impl Write, format: Format, lines: usize) -> io::Result<()> {
    let (mut log, mut random) = (BufWriter::new(file), fastrand::Rng::with_seed(1));
    for line in 0..lines {
        let second = (line / LINES_PER_LOGGED_SECOND).saturating_sub((line % 50 == 0).into());
        let (epoch, time) = (NOON + second, format!("12:{:02}:{:02}", second / 60, second % 60));
        let client = f64::from(CLIENTS).powf(random.f64()) as u32;
        let ip = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + client);
        let (path, size) = (format!("/api/orders/{}?page=2", random.u16(..)), random.u16(..));
        match format {
            Format::Combined | Format::Gzipped => writeln!(
                log,
                r#"{ip} - - [01/Mar/2026:{time} +0000] "GET {path} HTTP/1.1" 200 {size} "https://app.example.com/" "{AGENT}""#
            ),
            Format::Nginx => writeln!(
                log,
                r#"{{"time_iso8601":"2026-03-01T{time}+00:00","remote_addr":"{ip}","remote_user":"","request":"GET {path} HTTP/1.1","status":"200","body_bytes_sent":"{size}","request_time":"0.003","http_referer":"https://app.example.com/","http_user_agent":"{AGENT}"}}"#
            ),
            Format::Caddy => writeln!(
                log,
                r#"{{"level":"info","ts":{epoch}.25,"logger":"http.log.access.log0","msg":"handled request","request":{{"remote_ip":"{ip}","remote_port":"41342","client_ip":"{ip}","proto":"HTTP/1.1","method":"GET","host":"app.example.com","uri":"{path}","headers":{{"User-Agent":["{AGENT}"],"Accept":["*/*"],"Accept-Encoding":["gzip, br"]}}}},"bytes_read":0,"user_id":"","duration":0.003,"size":{size},"status":200,"resp_headers":{{"Server":["Caddy"],"Content-Type":["application/json"]}}}}"#
            ),
            Format::Traefik => writeln!(
                log,
                r#"{{"ClientAddr":"{ip}:41342","ClientHost":"{ip}","ClientPort":"41342","ClientUsername":"-","DownstreamContentSize":{size},"DownstreamStatus":200,"Duration":3000000,"OriginContentSize":{size},"OriginDuration":2900000,"OriginStatus":200,"Overhead":100000,"RequestAddr":"app.example.com","RequestContentSize":0,"RequestCount":{line},"RequestHost":"app.example.com","RequestMethod":"GET","RequestPath":"{path}","RequestPort":"-","RequestProtocol":"HTTP/1.1","RequestScheme":"http","RetryAttempts":0,"RouterName":"app@file","ServiceAddr":"10.0.0.2:3000","ServiceName":"app@file","ServiceURL":"http://10.0.0.2:3000","StartLocal":"2026-03-01T{time}.25Z","StartUTC":"2026-03-01T{time}.25Z","entryPointName":"web","level":"info","msg":"","time":"2026-03-01T{time}Z"}}"#
            ),
        }?;
    }
    log.flush()
}
