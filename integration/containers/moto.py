"""The node's moto, as AWS."""

import re
from urllib.parse import urlencode

from host import fetch, until

REGION = "us-east-1"
VERSIONS = {"autoscaling": "2011-01-01", "ec2": "2016-11-15"}


class Moto:
    def __init__(self, address: str) -> None:
        self.url = f"http://{address}:5000"
        self.environment = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def variables(self) -> list[dict[str, str]]:
        """Return the environment as a container's `env`."""
        return [{"name": name, "value": value} for name, value in self.environment.items()]

    def call(self, service: str, action: str, parameters: dict[str, str]) -> str:
        # moto reads the service and region from this header, and checks no signature.
        scope = f"test/20250101/{REGION}/{service}/aws4_request"
        headers = {"Authorization": f"AWS4-HMAC-SHA256 Credential={scope}, Signature=0"}
        body = urlencode({"Action": action, "Version": VERSIONS[service], **parameters})
        return fetch(self.url, body.encode(), headers)

    def create_group(self, name: str, instance_type: str) -> None:
        until("moto", lambda: self.call("ec2", "DescribeLaunchTemplates", {}))
        template = {
            "LaunchTemplateName": name,
            "LaunchTemplateData.ImageId": "ami-12c6146b",
            "LaunchTemplateData.InstanceType": instance_type,
        }
        self.call("ec2", "CreateLaunchTemplate", template)
        group = {
            "AutoScalingGroupName": name,
            "LaunchTemplate.LaunchTemplateName": name,
            "LaunchTemplate.Version": "$Latest",
            "AvailabilityZones.member.1": f"{REGION}a",
            "MinSize": "0",
            "MaxSize": "3",
        }
        self.call("autoscaling", "CreateAutoScalingGroup", group)

    def desired_capacity(self, name: str) -> int:
        chosen = {"AutoScalingGroupNames.member.1": name}
        described = self.call("autoscaling", "DescribeAutoScalingGroups", chosen)
        return int(re.findall(r"<DesiredCapacity>(\d+)<", described)[0])
