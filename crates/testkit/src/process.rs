use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::wait_until;

/// A child process that is killed, with its own children, when this is dropped.
#[derive(Debug)]
pub struct Process {
    child: Child,
    /// Kills the child's group once its standard input closes. That covers what `Drop` cannot: a
    /// server held in a static, and a test process that is interrupted or killed.
    watchdog: Child,
}

impl Process {
    /// Starts the command in a process group of its own.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let child = match command.process_group(0).spawn() {
            Ok(child) => child,
            Err(error) => panic!(
                "cannot start {:?}: {error}; scripts/test installs what the tests need",
                command.get_program()
            ),
        };
        let watchdog = Command::new("sh")
            .args(["-c", &format!("read -r _; kill -s KILL -- -{}", child.id())])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("sh starts");
        Self { child, watchdog }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The child itself, for its pipes.
    pub fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    /// Whether it has not exited yet.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for it to exit by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the process exits", || !self.is_running());
        self.child.wait().expect("the process has exited")
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    /// Sends SIGINT.
    pub fn interrupt(&self) {
        self.signal(Signal::INT);
    }

    /// Sends SIGHUP.
    pub fn hang_up(&self) {
        self.signal(Signal::HUP);
    }

    /// Sends SIGSTOP: its connections stay open and nothing answers.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    /// Sends SIGCONT.
    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the process is running");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Each of these fails only if its target has gone already.
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.watchdog.kill();
        let _ = self.watchdog.wait();
        let _ = self.child.wait();
    }
}
