//! Injects disk and clock faults into one Linux process. Loaded with `LD_PRELOAD`.
//!
//! `SHIM_FOLDER` names a directory. Its file `switches` is [`FaultSwitches`], which a test changes at any
//! time. If it has a copy of a store file, that copy tracks the synced data, so after a kill the two
//! differ in exactly the data that a power failure may lose.

#![expect(clippy::missing_safety_doc, reason = "each function has its C namesake's contract")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::mem::{ManuallyDrop, transmute_copy};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

#[repr(C)]
struct FaultSwitches {
    disk_full: AtomicI64,
    sync_fails: AtomicI64,
    /// A sync reports success and does nothing.
    sync_skipped: AtomicI64,
    sync_delay_us: AtomicI64,
    clock_offset_s: AtomicI64,
    /// The next sync of the database file fails, and resets this to 0. WAL syncs are not affected.
    database_sync_fails_once: AtomicI64,
}

const STORE_FILES: [&str; 2] = ["hookonce.db", "hookonce.db-wal"];
const EIO: c_int = 5;
const ENOSPC: c_int = 28;

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn mmap(
        address: usize,
        size: usize,
        protection: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut u8;
    fn __errno_location() -> *mut c_int;
}

static SHIM_DIRECTORY: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::var_os("SHIM_FOLDER").unwrap().into());

static SWITCHES: LazyLock<&FaultSwitches> = LazyLock::new(|| {
    let file =
        File::options().read(true).write(true).open(SHIM_DIRECTORY.join("switches")).unwrap();
    // Readable, writable and shared.
    unsafe { &*mmap(0, size_of::<FaultSwitches>(), 3, 1, file.as_raw_fd(), 0).cast() }
});

/// For each of `STORE_FILES` that has a copy: that copy, and what was written since the last sync.
type DurableCopy = Mutex<(File, Vec<Range<u64>>)>;
static DURABLE_COPIES: LazyLock<[Option<DurableCopy>; 2]> = LazyLock::new(|| {
    let open = |name| File::options().write(true).open(SHIM_DIRECTORY.join(name)).ok();
    STORE_FILES.map(|name| Some(Mutex::new((open(name)?, Vec::new()))))
});

/// The C library's own function.
fn resolve_libc_function<F>(name: &CStr) -> F {
    unsafe { transmute_copy(&dlsym(usize::MAX as *mut c_void, name.as_ptr())) }
}

/// The index in `STORE_FILES` of the file behind `fd`, and the file. Closing it would drop SQLite's
/// locks.
fn find_store_file(fd: c_int) -> Option<(usize, ManuallyDrop<File>)> {
    let path = fs::read_link(format!("/proc/self/fd/{fd}")).ok()?;
    let index = STORE_FILES
        .iter()
        .position(|name| path.ends_with(name) && !path.starts_with(&*SHIM_DIRECTORY))?;
    Some((index, ManuallyDrop::new(unsafe { File::from_raw_fd(fd) })))
}

fn fail_with_errno(code: c_int) -> c_int {
    unsafe { *__errno_location() = code };
    -1
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pwrite64(fd: c_int, data: *const u8, size: usize, offset: u64) -> isize {
    type Pwrite = unsafe extern "C" fn(c_int, *const u8, usize, u64) -> isize;
    static REAL: LazyLock<Pwrite> = LazyLock::new(|| resolve_libc_function(c"pwrite64"));
    let is_disk_full = SWITCHES.disk_full.load(SeqCst) != 0;
    let is_tracked = is_disk_full || DURABLE_COPIES.iter().any(Option::is_some);
    let range = offset..offset + size as u64;
    let file = is_tracked.then(|| find_store_file(fd)).flatten();
    if is_disk_full
        && file.as_ref().is_some_and(|(_, file)| range.end > file.metadata().unwrap().len())
    {
        return fail_with_errno(ENOSPC) as isize;
    }
    let written = unsafe { REAL(fd, data, size, offset) };
    if let Some(durable) = file.and_then(|(index, _)| DURABLE_COPIES[index].as_ref()) {
        durable.lock().unwrap().1.push(range);
    }
    written
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pwrite(fd: c_int, data: *const u8, size: usize, offset: u64) -> isize {
    unsafe { pwrite64(fd, data, size, offset) }
}

#[unsafe(no_mangle)]
pub extern "C" fn fsync(fd: c_int) -> c_int {
    intercept_sync(fd, c"fsync")
}

#[unsafe(no_mangle)]
pub extern "C" fn fdatasync(fd: c_int) -> c_int {
    intercept_sync(fd, c"fdatasync")
}

fn intercept_sync(fd: c_int, name: &CStr) -> c_int {
    let sync: extern "C" fn(c_int) -> c_int = resolve_libc_function(name);
    let Some((index, file)) = find_store_file(fd) else { return sync(fd) };
    std::thread::sleep(Duration::from_micros(SWITCHES.sync_delay_us.load(SeqCst) as u64));
    if SWITCHES.sync_skipped.load(SeqCst) != 0 {
        return 0;
    }
    let fails = SWITCHES.sync_fails.load(SeqCst) != 0
        || (index == 0 && SWITCHES.database_sync_fails_once.swap(0, SeqCst) != 0);
    if let Some(durable) = &DURABLE_COPIES[index] {
        let (copy, unsynced) = &mut *durable.lock().unwrap();
        // After a failure Linux marks the pages clean, and no later sync writes them.
        for range in unsynced.drain(..).filter(|_| !fails) {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let read = file.read_at(&mut bytes, range.start).unwrap();
            copy.write_all_at(&bytes[..read], range.start).unwrap();
        }
        if !fails {
            copy.set_len(file.metadata().unwrap().len()).unwrap();
        }
    }
    if fails { fail_with_errno(EIO) } else { sync(fd) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clock_gettime(clock: c_int, time: *mut [i64; 2]) -> c_int {
    type Clock = unsafe extern "C" fn(c_int, *mut [i64; 2]) -> c_int;
    static REAL: LazyLock<Clock> = LazyLock::new(|| resolve_libc_function(c"clock_gettime"));
    let result = unsafe { REAL(clock, time) };
    // Only the wall clock, number 0, can jump.
    if clock == 0 {
        unsafe { (*time)[0] += SWITCHES.clock_offset_s.load(SeqCst) };
    }
    result
}
