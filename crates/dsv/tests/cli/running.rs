//! A `dsv` process that a test watches and signals.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use crate::Folder;

/// Is killed when dropped, so that a failed test leaves nothing behind.
pub struct Running {
    pub child: Child,
    log: PathBuf,
}

impl Folder {
    pub fn start(&self, args: &str) -> Running {
        self.spawn(&mut self.command(args))
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        let log = self.path("log");
        command
            .stdout(Stdio::null())
            .stderr(File::create(&log).unwrap());
        Running {
            child: command.spawn().unwrap(),
            log,
        }
    }

    /// The whole lines in a run's metrics.
    pub fn steps_logged(&self, run: &str) -> usize {
        let text = fs::read_to_string(self.path(run).join("metrics.jsonl"));
        text.unwrap_or_default().matches('\n').count()
    }
}

impl Running {
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Fails if the process ends first.
    pub fn until(&mut self, reached: impl Fn(&Self) -> bool) {
        while !reached(self) {
            assert!(self.child.try_wait().unwrap().is_none(), "{}", self.log());
            std::thread::sleep(Duration::from_micros(300));
        }
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.child.id());
        assert!(
            Command::new("sh")
                .args(["-c", &kill])
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
