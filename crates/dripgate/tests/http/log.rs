//! The events that one test's thread logs.

use std::cell::RefCell;
use std::io;
use std::sync::Once;

thread_local!(static TEXT: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

pub(crate) struct Log;

impl Log {
    pub(crate) fn start() -> Self {
        // For the whole process: other threads' tests could otherwise have an event cached as unwanted.
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| tracing_subscriber::fmt().with_ansi(false).with_writer(|| Log).init());
        TEXT.take();
        Self
    }

    pub(crate) fn lines_with(&self, text: &str) -> Vec<String> {
        let all = TEXT.with_borrow(|bytes| String::from_utf8(bytes.clone()).unwrap());
        all.lines().filter(|line| line.contains(text)).map(str::to_owned).collect()
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TEXT.with_borrow_mut(|text| text.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
