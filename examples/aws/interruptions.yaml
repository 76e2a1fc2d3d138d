AWSTemplateFormatVersion: "2010-09-09"
Description: The queue, the EventBridge rules and the IAM policy for `slipway agent autoscaler --interruption-queue`.

Parameters:
  GroupNamePattern:
    Type: String
    Default: "*"
    Description: The Auto Scaling groups whose hooks the autoscaler may complete, such as prod-*.
  HookName:
    Type: String
    Default: slipway
    Description: Only terminate lifecycle hooks of this name reach the queue, so that other tools keep theirs.

Resources:
  Queue:
    Type: AWS::SQS::Queue
    Properties:
      # Long enough for a change of leader, and a notice that is older has lost most of its use.
      MessageRetentionPeriod: 900
      SqsManagedSseEnabled: true

  QueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref Queue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: events.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt Queue.Arn
            Condition:
              ArnEquals:
                aws:SourceArn:
                  - !GetAtt SpotRule.Arn
                  - !GetAtt StateRule.Arn
                  - !GetAtt MaintenanceRule.Arn
                  - !GetAtt HookRule.Arn

  SpotRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.ec2]
        detail-type:
          - EC2 Spot Instance Interruption Warning
          - EC2 Capacity Reservation Instance Interruption Warning
          - EC2 Instance Rebalance Recommendation
      Targets: [{Id: queue, Arn: !GetAtt Queue.Arn}]

  StateRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.ec2]
        detail-type: [EC2 Instance State-change Notification]
        detail:
          state: [stopping, stopped, shutting-down, terminated]
      Targets: [{Id: queue, Arn: !GetAtt Queue.Arn}]

  MaintenanceRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.health]
        detail-type: [AWS Health Event]
        detail:
          service: [EC2]
          eventTypeCategory: [scheduledChange]
      Targets: [{Id: queue, Arn: !GetAtt Queue.Arn}]

  HookRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.autoscaling]
        detail-type: [EC2 Instance-terminate Lifecycle Action]
        detail:
          LifecycleHookName: [!Ref HookName]
      Targets: [{Id: queue, Arn: !GetAtt Queue.Arn}]

  Policy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Lets Slipway's autoscaler read its interruption queue and complete lifecycle hooks.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [sqs:ReceiveMessage, sqs:DeleteMessage]
            Resource: !GetAtt Queue.Arn
          - Effect: Allow
            Action: [autoscaling:CompleteLifecycleAction]
            Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/${GroupNamePattern}

Outputs:
  QueueUrl:
    Description: For --interruption-queue.
    Value: !Ref Queue
  PolicyArn:
    Description: To be attached to the autoscaler's role.
    Value: !Ref Policy
