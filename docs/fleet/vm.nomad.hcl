# One VM as a Nomad job. The clients need raw_exec and vmm.
#
#     nomad var put nomad/jobs/vm AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=... AWS_REGION=...
#     nomad job run -var home=s3://BUCKET/vms/db -var image=docker://docker.io/library/redis vm.nomad.hcl

variable "home" {
  type = string
}

variable "image" {
  type = string
}

variable "flags" {
  type    = list(string)
  default = ["--save-every", "1m", "--memory", "1G", "-p", "0.0.0.0:6379:6379"]
}

job "vm" {
  group "vm" {
    # After a failure, any node will do.
    restart {
      attempts = 0
      mode     = "fail"
    }

    reschedule {
      delay          = "5s"
      delay_function = "constant"
      unlimited      = true
    }

    # The new task starts beside the old one, and so takes the VM over live.
    update {
      canary       = 1
      auto_promote = true
      health_check = "task_states"

      # The old task is stopped after this, so the handover must have begun by then.
      min_healthy_time = "1m"
    }

    task "vmm" {
      driver = "raw_exec"

      config {
        command = "vmm"
        args = concat([
          "run", "--home", var.home, "--image", var.image, "--linger", "--log-format", "text",
          "--api-sock", "${NOMAD_TASK_DIR}/vmm.sock", "--disk-dir", "${NOMAD_TASK_DIR}/disks",
        ], var.flags)
      }

      template {
        data        = "{{ with nomadVar \"nomad/jobs/vm\" }}{{ range .Tuples }}{{ .K }}={{ .V | toJSON }}\n{{ end }}{{ end }}"
        destination = "secrets/aws"
        env         = true
        change_mode = "noop"
      }

      # Time to park. The client's max_kill_timeout must allow it.
      kill_signal  = "SIGTERM"
      kill_timeout = "5m"

      resources {
        memory = 1536
      }
    }
  }
}
