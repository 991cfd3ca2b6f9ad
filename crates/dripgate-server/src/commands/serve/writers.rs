//! Tells whether a file is still open for writing. Half of a file can be valid, and must not load.
//!
//! Linux has two partial answers. inotify sees any writer, but only once a watch is set. `/proc`
//! shows those who began earlier, but only if this process may inspect them.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::files::Files;
use crate::logging::warn_throttled;

const WRITES: WatchFlags = WatchFlags::MODIFY.union(WatchFlags::CLOSE_WRITE);
const REPLACEMENTS: WatchFlags =
    WatchFlags::MOVED_FROM.union(WatchFlags::MOVED_TO).union(WatchFlags::DELETE);
/// inotify reports a change of only the mtime as a write, and no close follows that. So a write this old
/// is believed only if `/proc` shows its writer.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Writers {
    inotify: rustix::io::Result<OwnedFd>,
    watches: HashMap<i32, PathBuf>,
    /// Files that were written to, and not closed since, with the time of the last write.
    unclosed: HashMap<PathBuf, Instant>,
}

impl Writers {
    pub(super) fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        Self { inotify, watches: HashMap::new(), unclosed: HashMap::new() }
    }

    /// Follows writes to these files from now on, and takes note of those so far.
    pub(super) fn watch(&mut self, files: &Files) {
        self.read_events();
        for file in real_paths(files) {
            // The directory tells of a file that is made anew. A file that is mounted alone into
            // a container tells only of itself.
            let directory = file.parent().unwrap_or(&file).to_owned();
            let of_directory = WRITES | REPLACEMENTS | WatchFlags::EXCL_UNLINK;
            let own = is_mounted_alone(&file).then_some((file, WRITES));
            for (path, events) in own.into_iter().chain([(directory, of_directory)]) {
                let inotify = self.inotify.as_ref().map_err(|error| *error);
                match inotify.and_then(|it| inotify::add_watch(it, &path, events)) {
                    Ok(watch) => drop(self.watches.insert(watch, path)),
                    Err(error) => warn_throttled!(?path, %error, "cannot watch for writers"),
                }
            }
        }
    }

    /// One of these files that is open for writing.
    pub(super) fn find(&mut self, files: &Files) -> Option<PathBuf> {
        self.watch(files);
        let paths: Vec<_> = real_paths(files).collect();
        let unclosed = paths.iter().find(|path| self.unclosed.contains_key(*path));
        unclosed.cloned().or_else(|| open_in_another_process(&paths))
    }

    fn read_events(&mut self) {
        self.unclosed.retain(|_, written| written.elapsed() < LONGEST_PAUSE);
        let Ok(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            // The close of any file may be among the lost events.
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.unclosed.clear();
            }
            let Some(mut path) = self.watches.get(&event.wd()).cloned() else { continue };
            path.extend(event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())));
            if event.events().contains(ReadFlags::IGNORED) {
                self.watches.remove(&event.wd());
            } else if event.events().contains(ReadFlags::MODIFY) {
                self.unclosed.insert(path, Instant::now());
            } else {
                self.unclosed.remove(&path);
            }
        }
    }
}

fn real_paths(files: &Files) -> impl Iterator<Item = PathBuf> {
    files.paths().filter_map(|path| path.canonicalize().ok())
}

fn is_mounted_alone(file: &Path) -> bool {
    use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
    statx(CWD, file, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn open_in_another_process(paths: &[PathBuf]) -> Option<PathBuf> {
    let children = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
    let is_another = |name: &str| name.parse().is_ok_and(|id: u32| id != std::process::id());
    let processes = children("/proc".into()).filter(|_| !paths.is_empty());
    let others = processes.filter(|it| it.file_name().to_str().is_some_and(is_another));
    others.flat_map(|process| children(process.path().join("fd"))).find_map(|link| {
        let target = fs::read_link(link.path()).ok().filter(|target| paths.contains(target))?;
        // A link's own mode says how its file was opened.
        (link.metadata().ok()?.permissions().mode() & 0o200 != 0).then_some(target)
    })
}
